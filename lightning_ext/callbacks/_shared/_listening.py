"""Receive every scalar of a run, whether it came from ``self.log`` or through the writer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from lightning_ext._core import read_numbers
from lightning_ext._lightning import (
    Callback,
    closes_window,
    current_step,
    is_logging_step,
    logged_so_far,
    pending_logs,
)
from lightning_ext.callbacks._shared._filters import NameFilter
from lightning_ext.writers import writer_for


class ListeningCallback(Callback, ABC):
    """Calls ``_add_scalar`` with each scalar, on the steps at which the loggers get it.

    Lightning has no hook after the last ``self.log`` of a step or an epoch. So values are read
    once in this callback's turn, for the callbacks after it, and again at the next hook, for those
    logged since. One name can therefore be heard twice for a step, and the later value is right.
    """

    def __init__(self, include: list[str] | None, exclude: list[str] | None) -> None:
        self._wanted = NameFilter(include, exclude)
        self._names: dict[str, None] = {}
        self._unsettled: tuple[int, dict[str, Tensor]] | None = None
        self._unread: list[tuple[int, Mapping[str, Tensor | float]]] = []

    @abstractmethod
    def _add_scalar(self, name: str, step: int, value: float) -> None: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        writer_for(trainer).subscribe(self._receive)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        writer_for(trainer).unsubscribe(self._receive)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        writer_for(trainer).unsubscribe(self._receive)
        self._unsettled, self._unread = None, []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._set_aside(trainer)  # this step may log nothing, and then must not wait for a device

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if is_logging_step(trainer) and closes_window(trainer):
            self._watch(trainer, current_step(trainer))
            self._receive(pending_logs(trainer), current_step(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = current_step(trainer) - 1  # the axis has moved on, and Lightning steps back too
        self._watch(trainer, step)
        self._receive(pending_logs(trainer), step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)
        self._wanted.warn_unmatched(type(self).__name__, list(self._names))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._watch(trainer, current_step(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch(trainer, current_step(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)

    def _watch(self, trainer: Trainer, step: int) -> None:
        """Take whatever Lightning logs from now until ``_settle`` to belong to ``step``."""
        self._settle(trainer)
        self._unsettled = step, dict(logged_so_far(trainer))

    def _settle(self, trainer: Trainer) -> None:
        self._set_aside(trainer)
        self._catch_up()

    def _set_aside(self, trainer: Trainer) -> None:
        """Keep what Lightning has logged since ``_watch``, without reading it yet."""
        if self._unsettled is not None:
            (step, before), self._unsettled = self._unsettled, None
            now = logged_so_far(trainer).items()
            self._unread.append((step, {name: v for name, v in now if before.get(name) is not v}))

    def _receive(self, scalars: Mapping[str, Tensor | float], step: int) -> None:
        self._unread.append((step, scalars))
        self._catch_up()

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        for step, scalars in unread:
            self._names |= dict.fromkeys(scalars)
            wanted = {name: value for name, value in scalars.items() if self._wanted(name)}
            values = [v.squeeze() if isinstance(v, Tensor) else v for v in wanted.values()]
            for name, number in zip(wanted, read_numbers(values), strict=True):
                self._add_scalar(name, step, number)
