"""When to look at a step, and what to do with what is found."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import check_choice, check_count, logged_keys
from lightning_ext._diagnosis import (
    Finding,
    GradientFlowError,
    GradientFlowWarning,
    StepReport,
    merge,
)
from lightning_ext._lightning import (
    closes_window,
    current_step,
    fires,
    gather_for,
    hides_gradients,
    loss_scale,
    was_skipped,
)
from lightning_ext.callbacks._shared._filters import NameFilter
from lightning_ext.callbacks._shared._findings import Check, OnFinding
from lightning_ext.callbacks.gradient_flow import _picture
from lightning_ext.callbacks.gradient_flow._checked_fit import CheckedFit
from lightning_ext.writers import is_placeholder, writer_for


class GradientFlowCheck(Check):
    """Finds parameters that are not being trained, and the line that is responsible.

    It checks the first steps of a fit, then periodically, and again whenever other parameters
    become trainable. After a suspicious step it checks every step until it is sure. It never
    changes the training.

    Args:
        on_finding: Each finding is a warning, and text in the loggers. ``"raise"`` raises
            `GradientFlowError` instead of warning, and ``"stop"`` warns and ends the fit.
        first_n_steps: How many steps to check and trace at the start of a fit.
        every_n_steps: The interval of the later checks, or ``None`` for none.
        patience: How many consecutive steps a symptom must last if it could be harmless, as with
            a branch that is rarely taken. A proven problem is reported sooner.
        include: Shell-style patterns for the parameters, or modules, to report on. All by default.
        exclude: Patterns for those that are not meant to train.
        trace: Tracing records every operation of a step, which gives findings their line.
            ``"auto"`` traces the first steps and suspicious ones, ``"always"`` every checked step,
            and ``"never"`` none.
        picture_every_n_steps: The least number of steps between two gradient flow charts. One is
            also drawn when the fit ends. ``None`` draws none.

    Attributes:
        findings: The latest fit's findings so far. They are the same on every rank.

    Example:
        >>> check = GradientFlowCheck(on_finding="raise", exclude=["unused_head"])
        >>> trainer = Trainer(callbacks=[check])
    """

    _name, _key = "GradientFlowCheck", logged_keys.FLOW_FINDINGS
    _warning, _error = GradientFlowWarning, GradientFlowError

    def __init__(
        self,
        on_finding: OnFinding = "warn",
        *,
        first_n_steps: int = 3,
        every_n_steps: int | None = 200,
        patience: int = 20,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        trace: Literal["auto", "always", "never"] = "auto",
        picture_every_n_steps: int | None = 5000,
    ) -> None:
        super().__init__(on_finding)
        check_choice("trace", trace, ("auto", "always", "never"))
        first_n_steps = check_count("first_n_steps", first_n_steps)
        patience = check_count("patience", patience)
        if every_n_steps is not None:
            every_n_steps = check_count("every_n_steps", every_n_steps)
        if picture_every_n_steps is not None:
            picture_every_n_steps = check_count("picture_every_n_steps", picture_every_n_steps)
        self.first_n_steps = first_n_steps
        self.every_n_steps = every_n_steps
        self.patience = patience
        self.trace = trace
        self.picture_every_n_steps = picture_every_n_steps
        self._filter = NameFilter(include, exclude)
        self._run: CheckedFit | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running fit, which holds hooks and autograd's nodes."""
        return vars(self) | {"_run": None}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.findings, self._run = [], None
        if hides_gradients(trainer):
            rank_zero_warn(
                f"GradientFlowCheck is off: {type(trainer.strategy).__name__} does not leave "
                "gradients on the model's parameters. Use check_gradient_flow on one device."
            )
            return
        self._run = CheckedFit(
            trainer, self._filter, self.patience, may_trace=self.trace != "never"
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.start()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None:
            return
        step = current_step(trainer)
        if step != run.step:
            first = step - run.first_step < self.first_n_steps
            changed = run.trainable_set_is_new()
            run.step, run.observer = step, None
            if first or changed or run.judge.wants_step or fires(step, self.every_n_steps):
                run.observe(traced=first or changed or self.trace == "always")
        if run.observer is not None:
            run.observer.start_batch(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if (run := self._run) and run.observer:
            run.observer.note_loss(loss, ends_forward=pl_module.automatic_optimization)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `on_before_optimizer_step`, which a module that forgets to step never reaches.
        if (run := self._run) and run.observer and closes_window(trainer):
            run.observer.read_gradients(loss_scale(trainer))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if (run := self._run) and run.observer:
            run.observer.note_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None or run.observer is None:
            return
        run.observer.close()
        if not closes_window(trainer):
            return
        if was_skipped(trainer):  # StepGuard tells of it, and it says nothing of the other steps
            run.observer = None
            return
        report = run.local_report()
        # Shown before the ranks meet, since one with unused parameters can leave the others stuck.
        urgent = run.unused_under_ddp(report)
        self._warn(urgent)
        report = _over_ranks(replace(report, urgent=urgent), trainer)
        had_profile = bool(run.profiles)
        run.keep_profile(report)
        if run.profiles and not had_profile:  # at once, so that a run that is killed has one
            first = run.profiles[0]
            writer_for(trainer).table(
                logged_keys.FLOW_LAYERS, _picture.COLUMNS, first.rows, step=first.step
            )
        if (period := self.picture_every_n_steps) and report.step - run.drawn_at >= period:
            self._draw(trainer, run)
        self._settle(trainer, run, run.judge.assess(report), warned=bool(report.urgent))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()  # a module that skips the rest of an epoch skips the batch's end too

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.list_parameters()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()
        run, self._run = self._run, None
        if run is None:
            return
        self._draw(trainer, run)
        if rows := run.judge.experts.usage():
            writer_for(trainer).table(
                logged_keys.FLOW_EXPERTS, ("expert", "share_of_checked_steps"), rows, step=run.step
            )
        last = None
        if loss_scale(trainer) is None:
            run.observer = None
            last = _over_ranks(run.local_report(), trainer)
        self._settle(trainer, run, run.judge.conclude(last))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._remove_hooks()
        run, self._run = self._run, None
        if run is not None:  # no collective here: the other ranks may be anywhere
            findings = run.judge.new(run.explain(exception))
            self._record(trainer, findings, run.step)
            self._warn(findings)

    def _remove_hooks(self) -> None:
        if self._run is not None and self._run.observer is not None:
            self._run.observer.close()

    def _settle(
        self, trainer: Trainer, run: CheckedFit, findings: list[Finding], warned: bool = False
    ) -> None:
        for finding in run.judge.disproved(self.findings):
            self._withdraw(trainer, finding, run.step, "those parameters have learned since")
        if findings and self.on_finding == "raise":
            self._draw(trainer, run)
        self._act(trainer, findings, run.step, warned=warned)

    def _draw(self, trainer: Trainer, run: CheckedFit) -> None:
        if not run.profiles or run.profiles[-1].step == run.drawn_at:
            return
        first, latest = run.profiles[0], run.profiles[-1]
        run.drawn_at = latest.step
        if not trainer.is_global_zero or all(map(is_placeholder, trainer.loggers)):
            return
        writer = writer_for(trainer)
        with writer.together():
            if latest is not first:
                writer.table(
                    logged_keys.FLOW_LAYERS, _picture.COLUMNS, latest.rows, step=latest.step
                )
            if self.picture_every_n_steps is not None:
                picture = _picture.draw(latest, first)
                writer.image(logged_keys.FLOW_PICTURE, picture, step=latest.step)


def _over_ranks(report: StepReport, trainer: Trainer) -> StepReport:
    """Give every rank the same report, so that all of them decide alike with one collective."""
    return report if trainer.world_size == 1 else merge(gather_for(trainer)(report))
