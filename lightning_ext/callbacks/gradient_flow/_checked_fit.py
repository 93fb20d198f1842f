"""What the callback holds during one fit."""

from contextlib import suppress
from dataclasses import replace

import torch
from lightning.pytorch import Trainer

from lightning_ext._diagnosis import (
    Finding,
    Inventory,
    Judge,
    Observer,
    Rates,
    StepReport,
    averages,
    learning_rates,
    no_gradient,
    owners,
    take_inventory,
    unused_under_ddp,
)
from lightning_ext._lightning import (
    current_step,
    forbids_unused_parameters,
    swaps_parameters,
    why_untraceable,
)
from lightning_ext.callbacks._shared._filters import NameFilter
from lightning_ext.callbacks.gradient_flow import _picture


class CheckedFit:
    """One fit's judge, and the observer of the step that is being checked, if one is.

    Attributes:
        step: The step that is running.
        profiles: The first and the latest gradient sizes by layer.
        drawn_at: The step of the last picture.
    """

    def __init__(
        self, trainer: Trainer, wanted: NameFilter, patience: int, may_trace: bool
    ) -> None:
        self._trainer = trainer
        self._model = model = trainer.lightning_module
        self._wanted = wanted
        self._untraceable = why_untraceable(trainer) if may_trace else "trace='never'"
        self._first_rates: Rates = {}
        self._trainable_sets: set[int] = set()
        self._synchronised = {name for name, p in model.named_parameters() if p.requires_grad}
        self.judge = Judge(
            self._watches, patience, not model.automatic_optimization, self._untraceable
        )
        self.observer: Observer | None = None
        self.first_step = self.step = self.drawn_at = -1
        self.profiles: list[_picture.Profile] = []
        # Taken now, since gathered copies can stay in the shards' place once the model has run.
        self._shards: Inventory | None = None
        if swaps_parameters(trainer):
            self._shards = take_inventory(model)
        self.list_parameters()
        names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
        wanted.warn_unmatched("GradientFlowCheck", names)

    def start(self) -> None:
        """Note the first step, which a resumed fit knows only when training starts."""
        self.first_step = current_step(self._trainer)
        self.step = self.drawn_at = self.first_step - 1
        self._first_rates = learning_rates(self._trainer.optimizers)
        if self._shards is None:  # a rank's share of the weights would give it an answer of its own
            with suppress(torch.OutOfMemoryError):  # which the first step warns of
                self.judge.averages = averages(take_inventory(self._model))

    def list_parameters(self) -> None:
        """Walk the model for new parameters, which is too slow to do on every step."""
        named = self._shards.parameters if self._shards else dict(self._model.named_parameters())
        self._names, self._parameters = hash(tuple(named)), list(named.values())
        self._flags: list[bool] = []

    def trainable_set_is_new(self) -> bool:
        """Say whether this set was never checked. Two sets that take turns are new only once."""
        flags = [parameter.requires_grad for parameter in self._parameters]
        if flags == self._flags:
            return False
        self._flags = flags
        if (key := hash((self._names, *flags))) in self._trainable_sets:
            return False
        self._trainable_sets.add(key)
        self.judge.start_afresh()
        return True

    def observe(self, *, traced: bool) -> None:
        """Check the step that is starting."""
        traced = (traced or self.judge.wants_trace) and self._untraceable is None
        self.observer = self._new_observer(traced)

    def local_report(self) -> StepReport:
        """Finish the checked step, or else read the gradients that the last step left."""
        observer = self.observer or self._new_observer(traced=False)
        self.observer = None
        return observer.report(self.step, self._trainer.current_epoch, self._first_rates)

    def keep_profile(self, report: StepReport) -> None:
        overflowed = report.scale and not all(r.is_finite for r in report.readings.values())
        if report.readings and not report.is_empty and not overflowed:
            self.profiles[1:] = [_picture.profile(report)]

    def unused_under_ddp(self, report: StepReport) -> list[Finding]:
        """Name the parameters for which DDP is about to raise, exempt or not."""
        if report.loss is None or not forbids_unused_parameters(self._trainer):
            return []
        return self._unused(report)

    def explain(self, exception: BaseException) -> list[Finding]:
        """Add the parameters and the line to the two errors of torch that lack them."""
        if not isinstance(exception, RuntimeError):
            return []
        if "does not require grad" in str(exception):
            report = self.local_report()
            held = {n: r for n, r in report.readings.items() if r.group and self._watches(n)}
            causes = {name: reading.cause for name, reading in held.items() if not reading.stray}
            cut = {n: c for n, c in causes.items() if c and c.how in ("cut", "escaped")}
            return no_gradient(cut or causes, held, "", self._why_no_line)
        if forbids_unused_parameters(self._trainer) and "unused" in str(exception):
            self.observer = None  # the error comes a step late, before gradients are cleared
            report = self.local_report()
            readings = {name: replace(r, cause=None) for name, r in report.readings.items()}
            return self._unused(replace(report, readings=readings))
        return []

    @property
    def _why_no_line(self) -> str:
        return self._untraceable or "this step was not traced"

    def _new_observer(self, traced: bool) -> Observer:
        inventory = self._shards or take_inventory(self._model)
        return Observer(
            self._model, inventory, self._trainer.optimizers, traced, is_sharded=bool(self._shards)
        )

    def _unused(self, report: StepReport) -> list[Finding]:
        readings = {n: r for n, r in report.readings.items() if n in self._synchronised}
        return unused_under_ddp(readings, self._why_no_line)

    def _watches(self, name: str) -> bool:
        return self._wanted(*owners(name))
