"""Tell a run that cannot go on from one that only has a stretch of batches to skip."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._compat.lightning import batch_index, swaps_parameters
from lightning_ext._utils.batches import fields_of
from lightning_ext.callbacks._tracing._rerun import MicroBatch, rerunning
from lightning_ext.callbacks._tracing._sandbox import RerunError
from lightning_ext.callbacks.step_guard._incident import Clues
from lightning_ext.stats import Gather

_MOST_WAITS = 100  # in an epoch of unknown length

_DATA = "NaN or inf came with each of those batches, so fix the data."
_EPOCH = "No batch of a whole epoch gives a finite step. Check the evidence, and the targets."
_ADVICE = (
    "Check the line in the evidence. If training diverged, resume from an earlier checkpoint with "
    "a lower learning rate, a warm-up or gradient clipping."
)
_MODEL = (
    "A batch that was finite before fails now too, so the cause is not the data, but the model's "
    f"state, the weights or the learning rate. {_ADVICE}"
)


class Streak:
    """The steps that were skipped in a row, and the last batch that was not."""

    def __init__(self, trainer: Trainer, gather: Gather) -> None:
        self._trainer, self._gather = trainer, gather
        self._good: MicroBatch | None = None
        self._came_with_batches, self._is_empty = True, False
        self._setting: str | None = None

    def end(self, good: MicroBatch) -> None:
        """Take a batch whose update was applied."""
        self._good, self._came_with_batches = good, True

    def add(self, found: Clues, window: list[MicroBatch]) -> None:
        """Take a skipped step."""
        usual = _blank_fields(self._good.batch) if self._good else set()
        self._is_empty = any(_blank_fields(micro.batch) - usual for micro in window)
        self._came_with_batches &= bool(found.fields)
        self._setting = found.setting

    def why_stop(self, count: int, limit: int) -> str | None:
        """Say why the fit cannot go on, if so. Every rank asks, and gets the same answer."""
        trainer = self._trainer
        if not count or count % limit:
            return None
        own = self._is_empty, self._trains_still()
        are_empty, trains = zip(*self._gather(own), strict=True)
        epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        if self._setting or False in trains:
            return self._setting or _MODEL
        if self._came_with_batches and not any(are_empty):
            return _DATA
        if not any(are_empty) and not all(trains):
            return f"The cause was not found. {_ADVICE}"
        return _EPOCH if count >= (epoch if math.isfinite(epoch) else _MOST_WAITS * limit) else None

    def _trains_still(self) -> bool | None:
        """Run the last good batch in the bad one's place. ``None`` means that it cannot be run."""
        if (good := self._good) is None or good.batch is None or swaps_parameters(self._trainer):
            return None
        try:
            with rerunning(self._trainer) as rerun:
                return rerun.run(good.batch, batch_index(self._trainer), good.random).is_finite
        except RerunError:
            return None


def _blank_fields(batch: Any) -> set[str]:
    """Name the fields with nothing in them but zeros, a negative mark such as -100, or NaN."""
    fields = fields_of(batch).items()
    tensors = ((n, f) for n, f in fields if isinstance(f, Tensor) and f.layout == torch.strided)
    return {
        name for name, field in tensors if not field.is_complex() and _is_blank(field.flatten())
    }


def _is_blank(values: Tensor) -> bool:
    return bool(values.isnan().all() or (values[0] <= 0 and (values == values[0]).all()))
