"""When to look at the loss, how its course is followed, and the same check as a function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._compat.lightning import (
    callbacks_of,
    closes_window,
    current_step,
    hides_gradients,
    is_logging_step,
    swaps_parameters,
    unit_loss_scale,
    why_untraceable,
)
from lightning_ext._utils import keys
from lightning_ext._utils.batches import copy_within, count_rows
from lightning_ext._utils.devices import total_of
from lightning_ext._utils.errors import check_count
from lightning_ext._utils.state import RandomState, Snapshot
from lightning_ext.callbacks._check import Check, Finding, FindingsError, OnFinding
from lightning_ext.callbacks._exact_accumulation import counts_nothing
from lightning_ext.callbacks._observing import ObservingCheck
from lightning_ext.callbacks._tracing._rerun import LossFunction, MicroBatch, fit_copy
from lightning_ext.callbacks.loss_check._course import Course
from lightning_ext.callbacks.loss_check._first_steps import FirstSteps
from lightning_ext.callbacks.loss_check._verdict import Case, Verdict, examine
from lightning_ext.stats import Gather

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

_FEWEST_UNREAD, _MOST_UNREAD = 10, 100
_BATCHES, _ROWS = 8, 64  # at least, to compare with a constant answer
_MOST_BYTES = 2**28  # of those batches, and of the first weights
_MOST_EXAMINATIONS = 3


class LossCheckWarning(UserWarning):
    """The warning for a finding of `LossCheck`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", LossCheckWarning)  # it still goes to the loggers
    """


class LossCheckError(FindingsError):
    """Raised by ``LossCheck(on_finding="raise")``.

    Args:
        findings: What was found. It is kept as the attribute ``findings``.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_ext import LossCheck
        >>> def fit(model, loader):
        ...     try:
        ...         Trainer(callbacks=[LossCheck("raise")]).fit(model, loader)
        ...     except LossCheckError as error:
        ...         print(error.findings[0].line)
    """


class Following:
    """It reads the losses on logging steps, and decides alike on every rank.

    Attributes:
        non_finite: How many of the losses that were last read are NaN or inf.
    """

    def __init__(self, trainer: Trainer, patience: int, gather: Gather) -> None:
        self.course, self.non_finite = Course(patience), 0
        self._trainer, self._patience, self._gather = trainer, patience, gather
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._first_epoch = trainer.current_epoch
        self._unread: list[Tensor] = []
        self._window: list[Tensor] = []
        self._rate = _highest_rate(trainer)
        self._warms_up = False
        self._batches: list[MicroBatch] | None = None  # while they are being collected
        self._examinations = self._rows = 0
        self._examined_at = -math.inf  # the loss at the time
        self._first_weights: Snapshot | None = None
        weights = [p for p in trainer.lightning_module.parameters() if p.requires_grad]
        is_built = not any(map(nn.parameter.is_lazy, weights))
        if trainer.is_global_zero and is_built and sum(p.nbytes for p in weights) <= _MOST_BYTES:
            self._first_weights = Snapshot([weights], to_host=True)

    @property
    def wants_batches(self) -> bool:
        """Whether an examination is coming."""
        return self._batches is not None

    def note_batch(self, batch: Any, index: int) -> None:
        """Keep it, if an examination is coming."""
        if (kept := self._batches) is None:
            return
        self._rows += count_rows(batch) or _ROWS
        if (
            (len(kept) >= _BATCHES and self._rows > _ROWS)
            or not self._trainer.is_global_zero
            or batch is None
        ):
            return
        if (copy := copy_within(batch, _MOST_BYTES / (len(kept) + 1))[0]) is not None:
            kept.append(
                MicroBatch(index, copy, RandomState.now(self._trainer.strategy.root_device))
            )

    def note_loss(self, loss: Tensor) -> None:
        """Take what is about to be given to backward."""
        total, scale = total_of(loss, is_private=self._is_automatic), unit_loss_scale(self._trainer)
        self._window.append(total if scale is None else total / scale)

    def end_step(self) -> bool:
        """Return whether that has read the losses so far."""
        window, self._window = self._window, []
        zero = None if window else torch.zeros((), device=self._trainer.strategy.root_device)
        self._unread.append(sum(window[1:], window[0]) if zero is None else zero)
        most = _MOST_UNREAD if self._batches is None else _MOST_UNREAD // 4
        logs = len(self._unread) >= _FEWEST_UNREAD and is_logging_step(self._trainer)
        is_first_chance = self.course.steps + len(self._unread) == self._patience
        if logs or is_first_chance or len(self._unread) >= most:
            self.read()
        return not self._unread

    def read(self) -> None:
        """Bring the course up to date. It syncs with the device and the other ranks."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        ranks = self._gather(torch.stack(unread).tolist())
        losses = [sum(step) / len(ranks) for step in zip(*ranks, strict=True)]
        self.course.add(losses)
        self.non_finite = sum(not math.isfinite(loss) for loss in losses)
        groups = self._trainer.optimizers[0].param_groups
        rate = _highest_rate(self._trainer)
        rises = rate > self._rate
        self._rate = max(rate, self._rate)
        planned = max(float(group.get("initial_lr", 0)) for group in groups)
        self._warms_up = rises or self._rate < planned / 2  # as between the steps of one by epochs

    def verdict(self, first: FirstSteps, *, is_explained: bool) -> Verdict | None:
        """After a read, ask for batches if the loss fails to fall, and examine at the next one."""
        course, trainer = self.course, self._trainer
        if self._batches is None and not self._is_worth_examining():
            return None
        rows, are_explained = zip(*self._gather((self._rows, is_explained)), strict=True)
        if any(are_explained):
            return None
        if self._batches is None:
            self._batches, self._rows = [], 0
            return None
        if min(rows) < _ROWS:
            return None
        case = Case(
            course, self._batches, first.heads, first.doubts(), self._first_weights, self._rate
        )
        self._batches, self._examined_at = None, course.level
        self._examinations += 1
        examines = trainer.is_global_zero and (course.has_no_floor or not first.has_moving_target)
        verdicts: list[Verdict] = self._gather(examine(case, trainer) if examines else Verdict())
        return verdicts[0]

    def _is_worth_examining(self) -> bool:
        course, again = self.course, self._trainer.current_epoch > self._first_epoch
        if course.has_no_floor and not self._examinations:
            return True
        if self._examinations == _MOST_EXAMINATIONS or not course.fails_to_fall(
            sees_rows_again=again
        ):
            return False
        is_news = not self._examinations or course.level > self._examined_at + abs(
            self._examined_at
        )
        return is_news and (course.rises or not self._warms_up)


def _highest_rate(trainer: Trainer) -> float:
    groups = trainer.optimizers[0].param_groups
    return max((float(group["lr"]) for group in groups if group.get("lr") is not None), default=0)


class LossCheck(Check):
    """Finds out why the loss does not fall although gradients flow.

    It traces the first batches for bugs in the loss, such as a softmax before cross-entropy, and
    names their line. If the loss later rises, or stays at a constant baseline, it looks for the
    cause with experiments such as overfitting one batch. It never changes the training.

    A pattern that may be meant, such as comparing all pairs of outputs and targets, is reported
    only if the loss also fails to fall. A loss is suspect if its last 150 values show no decrease
    beyond their noise, or in a warm-up if it rises. The baseline is the same model, whose last
    layers give every example their average output. A stall is not reported beside another finding,
    which is its likely cause, nor if a path goes around the last trained layer.

    The experiments run on rank 0, at most three times in a fit. To overfit is to halve the
    baseline's loss in 100 steps, and each of about four attempts runs the step 120 times. They need
    the initial weights, which are kept on the CPU if they fit in 256 MiB. Losses are read from the
    device on logging steps, and at least once in 100 steps.

    Args:
        on_finding: Each finding is a warning, and text in the loggers. ``"raise"`` raises
            `LossCheckError` instead of warning, and ``"stop"`` warns and ends the fit.
        patience: How many steps the loss gets to start falling. With ``None``, only the first
            batches are checked.
        ignore: Kinds of finding that are meant: ``"wrong_targets"`` or ``"padding_in_loss"``.

    Attributes:
        findings: The latest fit's findings so far. They are the same on every rank.

    Example:
        >>> trainer = Trainer(callbacks=[LossCheck(on_finding="raise")])
    """

    _name, _key = "LossCheck", keys.LOSS_FINDINGS
    _warning, _error = LossCheckWarning, LossCheckError
    _may_be_meant = ("wrong_targets", "padding_in_loss")

    def __init__(
        self,
        on_finding: OnFinding = "warn",
        *,
        patience: int | None = 200,
        ignore: Sequence[str] = (),
    ) -> None:
        super().__init__(on_finding, ignore)
        self.patience = None if patience is None else check_count("patience", patience, minimum=20)
        self._first: FirstSteps | None = None
        self._following: Following | None = None
        self._batches = self._traced_until = 0
        self._is_looking = False
        self._stall: tuple[Finding, float] | None = None  # with the loss below which it is untrue

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running fit, which holds hooks and autograd's nodes."""
        return vars(self) | {"_first": None, "_following": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.findings, self._stall, self._batches = [], None, 0
        is_whole = not hides_gradients(trainer) and not swaps_parameters(trainer)
        self._first = FirstSteps(pl_module, trainer.optimizers if is_whole else [])
        self._traced_until = _TRACED_BATCHES if is_whole and not why_untraceable(trainer) else 0
        # Where optimizers take turns, as in a GAN, no loss is meant to fall.
        patience = self.patience if len(trainer.optimizers) == 1 else None
        self._following = Following(trainer, patience, self._gather(trainer)) if patience else None
        self._plan(self._first)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._following is not None:
            self._following.note_batch(batch, batch_idx)
        if self._first is not None and self._is_looking:
            is_traced = self._batches < self._traced_until and not counts_nothing(trainer)
            self._first.start_batch(batch, traced=is_traced)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._first is not None and self._is_looking:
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
        self._batches += 1
        if self._is_looking:
            first.end_batch()
            if self._batches == _REPORTED_AFTER[-1]:
                first.close()
            self._plan(first)
        if self._batches in _REPORTED_AFTER or self._batches == self._traced_until:
            self._report_signs(first, trainer)
        if (following := self._following) and closes_window(trainer) and following.end_step():
            self._follow(following, first, trainer)
            self._plan(first)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that skips the rest of an epoch skips the batch's end.
        if self._first is not None:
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

    def _detach(self) -> None:
        if self._first is not None:
            self._first.close()
        self._first = self._following = None

    def _plan(self, first: FirstSteps) -> None:
        """Mute the hooks that have nothing to do, until a batch is traced or kept again."""
        self._is_looking = self._batches < self._traced_until or first.watches_clearing
        keeps = self._following is not None and self._following.wants_batches
        self._listen("on_train_batch_start", self._is_looking or keeps)
        self._listen("on_after_backward", self._is_looking)
        self._listen("on_before_optimizer_step", self._is_looking)

    def _report_signs(self, first: FirstSteps, trainer: Trainer) -> None:
        ranks = self._gather(trainer)(first.findings())
        fresh = {_identity(f): f for rank in reversed(ranks) for f in rank}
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
        checks = (c for c in callbacks_of(trainer) if isinstance(c, Check))
        is_explained = any(c.findings for c in checks if not isinstance(c, ObservingCheck))
        if (verdict := following.verdict(first, is_explained=is_explained)) and verdict.finding:
            level = following.course.mean
            if verdict.finding.kind != "unbounded_loss":
                floor = min(level, verdict.chance or following.course.start) * 0.85
                self._stall = verdict.finding, floor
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
