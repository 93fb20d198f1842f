"""When to look at the loss, and the same check as a function."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._core import check_count, logged_keys
from lightning_ext._diagnosis import Finding, FirstSteps, LossCheckError, LossCheckWarning
from lightning_ext._lightning import (
    callbacks_of,
    closes_window,
    current_step,
    gather_for,
    hides_gradients,
    swaps_parameters,
    why_untraceable,
)
from lightning_ext.callbacks._exact_accumulation import counts_nothing
from lightning_ext.callbacks._shared._findings import Check, OnFinding
from lightning_ext.callbacks._shared._trial import LossFunction, fit_copy
from lightning_ext.callbacks.loss_check._following import Following

_TRACED_BATCHES = 3
_REPORTED_AFTER = (
    _TRACED_BATCHES,
    5,
    20,
    50,
    200,
    1000,
)  # batches. A module may step only now and then.
_BATCHES_TO_CATCH_NAN = 8


class LossCheck(Check):
    """Finds out why the loss does not fall although gradients flow.

    It traces the first batches for bugs in the loss, such as a softmax before cross-entropy, and
    names their line. If the loss later rises, or stays at a constant baseline, it looks for the
    cause with experiments such as overfitting one batch. It never changes the training.

    Args:
        on_finding: Each finding is a warning, and text in the loggers. ``"raise"`` raises
            `LossCheckError` instead of warning, and ``"stop"`` warns and ends the fit.
        patience: How many steps the loss gets to start falling. With ``None``, only the first
            batches are checked.

    Attributes:
        findings: The latest fit's findings so far. They are the same on every rank.

    Example:
        >>> trainer = Trainer(callbacks=[LossCheck(on_finding="raise")])
    """

    _name, _key = "LossCheck", logged_keys.LOSS_FINDINGS
    _warning, _error = LossCheckWarning, LossCheckError

    def __init__(self, on_finding: OnFinding = "warn", *, patience: int | None = 200) -> None:
        super().__init__(on_finding)
        self.patience = None if patience is None else check_count("patience", patience, minimum=20)
        self._first: FirstSteps | None = None
        self._following: Following | None = None
        self._batches = self._traced_until = 0
        self._stall: tuple[Finding, float] | None = None  # with the loss below which it is untrue

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running fit, which holds hooks and autograd's nodes."""
        return vars(self) | {"_first": None, "_following": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.findings, self._stall, self._batches = [], None, 0
        is_whole = not hides_gradients(trainer) and not swaps_parameters(trainer)
        self._first = FirstSteps(pl_module, trainer.optimizers if is_whole else [])
        self._traced_until = _TRACED_BATCHES * (is_whole and not why_untraceable(trainer))
        # Where optimizers take turns, as in a GAN, no loss is meant to fall.
        follows = self.patience and len(trainer.optimizers) == 1
        self._following = Following(trainer, self.patience or 0) if follows else None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._following is not None:
            self._following.note_batch(batch, batch_idx)
        is_traced = self._batches < self._traced_until
        if (first := self._first) is not None and (is_traced or first.watches_clearing):
            first.start_batch(batch, traced=is_traced and not counts_nothing(trainer))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._first is not None:
            self._first.note_loss(loss, ends_forward=pl_module.automatic_optimization)
        if self._following is not None:
            self._following.note_loss(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._first is not None:
            self._first.note_gradients()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._first is not None:
            self._first.note_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (first := self._first) is None:
            return
        first.end_batch()
        self._batches += 1
        if self._batches == _REPORTED_AFTER[-1]:
            first.close()
        if self._batches in (*_REPORTED_AFTER, self._traced_until):
            self._report_signs(first, trainer)
        if (following := self._following) and closes_window(trainer) and following.end_step():
            self._follow(following, first, trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (
            self._first is not None
        ):  # a module that skips the rest of an epoch skips the batch's end
            self._first.end_batch()

    on_train_epoch_end = on_validation_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        first, following = self._first, self._following
        self._detach()
        if first is None:
            return
        self._report_signs(first, trainer)
        if following is not None:
            following.read()
            self._follow(following, first, trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._first is not None:
            self._first.close()
        self._first = self._following = None

    def _report_signs(self, first: FirstSteps, trainer: Trainer) -> None:
        fresh = {
            _identity(f): f
            for rank in reversed(gather_for(trainer)(first.findings()))
            for f in rank
        }
        for finding in self.findings:
            fresh.pop(_identity(finding), None)
        self._act(trainer, list(fresh.values()), current_step(trainer))

    def _follow(self, following: Following, first: FirstSteps, trainer: Trainer) -> None:
        step = current_step(trainer)
        if self._stall is not None and following.course.is_below(self._stall[1]):
            finding, self._stall = self._stall[0], None
            self._withdraw(
                trainer, finding, step, f"the loss has fallen to {following.course.level:.4g}"
            )
        if following.non_finite > 1 and self._traced_until == _TRACED_BATCHES:
            self._traced_until = self._batches + _BATCHES_TO_CATCH_NAN
        # One cause gives one finding, so the course is silent once a check has named one.
        if any(isinstance(c, Check) and c.findings for c in callbacks_of(trainer)):
            return
        if (verdict := following.verdict(first)) and verdict.finding:
            level = following.course.mean
            self._stall = (
                verdict.finding,
                min(level, verdict.chance or following.course.start) * 0.85,
            )
            self._act(trainer, [verdict.finding], step)


def _identity(finding: Finding) -> object:
    return finding.kind, finding.file, finding.line


def check_loss(
    module: nn.Module, batch: Any, *, loss_fn: LossFunction | None = None, steps: int = 5
) -> list[Finding]:
    """Train a copy of ``module`` briefly on one batch, and return what is wrong with its loss.

    The module, the batch and the random state do not change, and nothing is logged.

    Args:
        module: A LightningModule, or any ``nn.Module`` together with ``loss_fn``.
        batch: What ``training_step`` or ``loss_fn`` takes.
        loss_fn: ``loss_fn(module, batch)`` returns the loss, which Adam then trains on.
        steps: At least 5. With 250 it also finds a model that cannot overfit the batch.

    Example:
        >>> import torch
        >>> def loss_fn(model, batch):
        ...     return nn.functional.cross_entropy(model(batch[0]).softmax(-1), batch[1])
        >>> batch = torch.randn(4, 2), torch.tensor([0, 1, 2, 0])
        >>> [finding] = check_loss(nn.Linear(2, 3), batch, loss_fn=loss_fn)
        >>> finding.kind, finding.operation
        ('wrong_loss_input', 'softmax')
    """
    check = LossCheck()
    fit_copy(module, batch, loss_fn, check_count("steps", steps, minimum=5), [check])
    return check.findings
