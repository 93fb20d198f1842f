"""The base of the checks that consist of observers, each of which looks at a few batches."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_ext._compat.lightning import current_step, hides_gradients, swaps_parameters
from lightning_ext.callbacks._check import Check, Finding, OnFinding

NEVER = math.inf
_SHARED_AFTER = (5, 6, 20, 70)  # batches. Ranks share findings after each epoch and validation too.

Found = Iterable[Finding] | None


class Observer:
    """Looks at one thing during one fit, on one rank. It never waits for another.

    Attributes:
        due: The index in the epoch from which it wants training batches.
        is_whole: Whether the model is not sharded, so that its weights and steps can be examined.
        wants_validation: Whether it wants the first validation loader's next batch.
        for_ranks: What `compare_ranks` is to get from this rank.
    """

    due: float = NEVER
    wants_validation = False
    for_ranks: object = None

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        self.is_whole = not hides_gradients(trainer) and not swaps_parameters(trainer)

    def start_epoch(self) -> Found:
        return None

    def before_batch(self, batch: Any, index: int) -> Found:
        return None

    def before_step(self, optimizer: Optimizer) -> Found:
        return None

    def after_batch(self) -> Found:
        return None

    def before_validation_batch(self, batch: Any, index: int) -> Found:
        return None

    def after_validation_batch(self) -> Found:
        return None

    def end_validation(self) -> Found:
        return None

    def end_epoch(self) -> Found:
        return None

    def end_fit(self) -> Found:
        return None

    def compare_ranks(self, values: list[Any]) -> Found:
        return None

    def close(self) -> None:
        """Remove what it has attached for a batch, whose end may never come."""


class ObservingCheck(Check):
    """Calls its observers when they are due, and reports each kind of finding once.

    An observer that fails is dropped. The ranks meet at fixed points, whatever their observers
    do, so none is left waiting.
    """

    def __init__(self, on_finding: OnFinding = "warn", *, ignore: Sequence[str] = ()) -> None:
        super().__init__(on_finding, ignore)
        self._observers: list[Observer] = []
        self._called: list[Observer] = []  # for the running batch
        self._unshared: list[Finding] = []
        self._due, self._batches, self._is_fitting = NEVER, 0, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_observers": [], "_called": []}

    def _kinds_of_observer(self) -> Sequence[type[Observer]]:
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.findings, self._unshared, self._batches, self._is_fitting = [], [], 0, True
        self._observers = []
        for kind in self._kinds_of_observer():
            try:
                self._observers.append(kind(trainer))
            except Exception as error:
                self._note_failure(error)
        self._plan(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._call(trainer, self._observers, "start_epoch")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx >= self._due:
            self._called = [o for o in self._observers if batch_idx >= o.due]
            self._call(trainer, self._called, "before_batch", batch, batch_idx)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._called:
            self._call(trainer, self._called, "before_step", optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._batches += 1
        if called := self._called:
            self._called = []
            self._call(trainer, called, "after_batch")
        if self._batches in _SHARED_AFTER and trainer.world_size > 1:
            self._share(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_batch()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not dataloader_idx:  # the others may well be training rows, or another domain's
            self._called = [o for o in self._observers if o.wants_validation]
            self._call(trainer, self._called, "before_validation_batch", batch, batch_idx)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        called, self._called = self._called, []
        self._call(trainer, called, "after_validation_batch")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "end_validation")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "end_epoch")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "end_fit")
        self._detach()

    def _detach(self) -> None:
        self._close_batch()
        self._observers, self._due, self._is_fitting = [], NEVER, False

    def _close_batch(self) -> None:
        called, self._called = self._called, []
        for observer in called:
            observer.close()

    def _end(self, trainer: Trainer, hook: str) -> None:
        if self._is_fitting:
            self._close_batch()
            self._call(trainer, self._observers, hook)
            self._share(trainer)

    def _call(self, trainer: Trainer, observers: list[Observer], hook: str, *args: Any) -> None:
        for observer in [o for o in observers if o in self._observers]:
            try:
                self._unshared += getattr(observer, hook)(*args) or ()
            except Exception as error:
                self._observers.remove(observer)
                with suppress(Exception):
                    observer.close()
                self._note_failure(error)
        self._plan(trainer)
        if self._unshared and trainer.world_size == 1:
            self._share(trainer)

    def _plan(self, trainer: Trainer) -> None:
        """Mute the hooks that no observer is waiting for."""
        self._due = min((observer.due for observer in self._observers), default=NEVER)
        counts = trainer.world_size > 1 and self._batches < _SHARED_AFTER[-1]
        validates = any(observer.wants_validation for observer in self._observers)
        self._listen("on_train_batch_start", self._due < NEVER)
        self._listen("on_before_optimizer_step", bool(self._called))
        self._listen("on_train_batch_end", bool(self._called) or counts)
        self._listen("on_validation_batch_start", validates)
        self._listen("on_validation_batch_end", bool(self._called))

    def _share(self, trainer: Trainer) -> None:
        found, self._unshared = self._unshared, []
        offered = {type(observer): observer.for_ranks for observer in self._observers}
        ranks = self._gather(trainer)((found, offered))
        fresh = {f.kind: f for findings, _ in reversed(ranks) for f in reversed(findings)}
        for finding in self.findings:
            fresh.pop(finding.kind, None)
        for observer in list(self._observers) if len(ranks) > 1 else ():  # for the next meeting
            values = [of_rank.get(type(observer)) for _, of_rank in ranks]
            self._call(trainer, [observer], "compare_ranks", values)
        self._act(trainer, list(reversed(fresh.values())), current_step(trainer))
