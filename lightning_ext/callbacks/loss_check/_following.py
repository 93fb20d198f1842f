"""Follow a run's loss, and examine the model when it fails to fall."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_ext._core import RandomState, Snapshot, copy_within
from lightning_ext._diagnosis import Case, Course, FirstSteps, MicroBatch, Verdict, examine
from lightning_ext._lightning import gather_for, is_logging_step, sum_over_ranks, unit_loss_scale

_FEWEST_UNREAD, _MOST_UNREAD = 10, 100
_BATCHES = 8
_MOST_BYTES = 2**28  # of those batches, and of the first weights
_MOST_EXAMINATIONS = 3


class Following:
    """It reads the losses on logging steps, and decides alike on every rank.

    Attributes:
        non_finite: How many of the losses that were last read are NaN or inf.
    """

    def __init__(self, trainer: Trainer, patience: int) -> None:
        self.course, self.non_finite = Course(patience), 0
        self._trainer, self._patience = trainer, patience
        self._first_epoch = trainer.current_epoch
        self._unread: list[Tensor] = []
        self._window: list[Tensor] = []
        self._rate: float | None = None
        self._warms_up = False
        self._batches: list[MicroBatch] | None = None  # while they are being collected
        self._examinations = 0
        self._examined_at = -math.inf  # the loss at the time
        self._first_weights: Snapshot | None = None
        weights = [p for p in trainer.lightning_module.parameters() if p.requires_grad]
        is_built = not any(map(nn.parameter.is_lazy, weights))
        if trainer.is_global_zero and is_built and sum(p.nbytes for p in weights) <= _MOST_BYTES:
            self._first_weights = Snapshot([weights], to_host=True)

    def note_batch(self, batch: Any, index: int) -> None:
        """Keep it, if an examination is coming."""
        kept = self._batches
        if (
            kept is None
            or len(kept) == _BATCHES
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
        total, scale = loss.detach().sum(dtype=torch.float32), unit_loss_scale(self._trainer)
        self._window.append(total if scale is None else total / scale)

    def end_step(self) -> bool:
        """Return whether that has read the losses so far."""
        window, self._window = self._window, []
        zero = None if window else torch.zeros((), device=self._trainer.strategy.root_device)
        self._unread.append(sum(window[1:], window[0]) if zero is None else zero)
        most = _MOST_UNREAD if self._batches is None else _MOST_UNREAD // 4
        logs = is_logging_step(self._trainer) and len(self._unread) >= _FEWEST_UNREAD
        is_first_chance = self.course.steps + len(self._unread) == self._patience
        if logs or is_first_chance or len(self._unread) >= most:
            self.read()
        return not self._unread

    def read(self) -> None:
        """Bring the course up to date. It syncs with the device and the other ranks."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        losses = (
            sum_over_ranks(torch.stack(unread), self._trainer) / self._trainer.world_size
        ).tolist()
        self.course.add(losses)
        self.non_finite = sum(not math.isfinite(loss) for loss in losses)
        groups = self._trainer.optimizers[0].param_groups
        rate = max(
            (float(group["lr"]) for group in groups if group.get("lr") is not None), default=0
        )
        rises = self._rate is not None and rate > self._rate
        self._rate = max(rate, self._rate or 0)
        planned = max(float(group.get("initial_lr", 0)) for group in groups)
        self._warms_up = rises or self._rate < planned / 2  # as between the steps of one by epochs

    def verdict(self, first: FirstSteps) -> Verdict | None:
        """After a read, ask for batches if the loss fails to fall, and examine at the next one."""
        course, trainer = self.course, self._trainer
        if self._batches is None:
            self._batches = [] if self._is_worth_examining() else None
            return None
        case = Case(
            course, self._batches, first.heads, first.doubts(), self._first_weights, self._rate
        )
        self._batches, self._examined_at = None, course.level
        self._examinations += 1
        examines = trainer.is_global_zero and not first.has_moving_target
        verdict = examine(case, trainer) if examines else Verdict()
        verdicts: list[Verdict] = gather_for(trainer)(verdict)
        return verdicts[0]

    def _is_worth_examining(self) -> bool:
        course, again = self.course, self._trainer.current_epoch > self._first_epoch
        if self._examinations == _MOST_EXAMINATIONS or not course.fails_to_fall(
            sees_rows_again=again
        ):
            return False
        is_news = not self._examinations or course.level > self._examined_at + abs(
            self._examined_at
        )
        return is_news and (course.rises or not self._warms_up)
