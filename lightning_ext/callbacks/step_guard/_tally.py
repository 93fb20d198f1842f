"""What the guard carries from step to step: recent levels, and the counts that it logs."""

import math
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import logged_keys
from lightning_ext._diagnosis import Fault, Level
from lightning_ext._lightning import sum_over_ranks
from lightning_ext.callbacks.step_guard._window import Reading

_SPIKES_THAT_MAKE_A_LEVEL = 3
_COUNTS = ("skipped", "skipped_in_a_row", "saved", "clipped", "clippable")


class Tally:
    """It is the same on every rank.

    Attributes:
        clippable: The optimizer steps that clipping was applied to, changed or not.
    """

    def __init__(self) -> None:
        self.load({})

    def load(self, state: dict[str, Any]) -> None:
        """Undo `state`. An empty one starts from scratch."""
        self.skipped, self.skipped_in_a_row, self.saved, self.clipped, self.clippable = (
            state.get(name, 0) for name in _COUNTS
        )
        self._levels: dict[str, Level] = defaultdict(Level)
        self._levels |= {name: Level(stored) for name, stored in state.get("levels", {}).items()}
        self._spikes_in_a_row: dict[int, int] = dict(state.get("spikes_in_a_row", {}))
        self._size: float = state.get("size", 0.0)  # of a usual window: a moving geometric mean
        self._norms: dict[int, float] = {}  # the latest step's, by optimizer
        self._other_norms: dict[int, float] = {}  # the same, on the other side of clipping
        self._unread: list[tuple[int, float, Tensor]] = []

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        levels = {name: level.state() for name, level in self._levels.items()}
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {
            "levels": levels,
            "spikes_in_a_row": dict(self._spikes_in_a_row),
            "size": self._size,
        }

    def judge(self, which: int, reading: Reading, threshold: float) -> Fault | None:
        """Take the step of optimizer number ``which``, and return what is wrong with it."""
        self._norms[which] = reading.norm
        if not math.isfinite(reading.loss):
            return Fault("loss", reading.loss)
        if not math.isfinite(reading.norm):
            return Fault("norm", reading.norm)
        if not math.isfinite(reading.buffers):
            return Fault("buffers", reading.buffers)
        if not reading.norm:  # a batch that is all masked says nothing of the level
            return None
        loss, norm = self._levels[f"loss {which}"], self._levels[f"norm {which}"]
        fault, size = None, self._size or reading.size
        self._size = size * (reading.size / size) ** 0.02 if size and reading.size else size
        if ratio := reading.size / (size or math.inf):
            # A sum grows with its batch, and a small batch's mean varies more.
            threshold *= max(ratio, ratio**-0.5)
        if loss.is_spike(reading.loss, threshold):
            fault = Fault("loss", reading.loss, loss.typical)
        elif norm.is_spike(reading.norm, 2 * threshold):  # which varies more
            fault = Fault("norm", reading.norm, norm.typical)
        in_a_row = self._spikes_in_a_row.get(which, 0) + 1 if fault else 0
        self._spikes_in_a_row[which] = in_a_row
        if in_a_row > _SPIKES_THAT_MAKE_A_LEVEL:  # other data, or more layers that train
            del self._levels[f"loss {which}"], self._levels[f"norm {which}"]
            return None
        if fault is None:
            loss.add(reading.loss)
            norm.add(reading.norm)
        return fault

    def note_clipping(self, which: int, squares: Tensor) -> None:
        """Take this rank's share of a judged step's squared norm on the other side of clipping."""
        self._unread.append((which, self._norms[which], squares))

    def read_clipping(self, trainer: Trainer) -> None:
        """Bring the counts up to date. It syncs with the device and the other ranks."""
        unread, self._unread = self._unread, []
        if unread:
            others = sum_over_ranks(torch.stack([entry[2] for entry in unread]), trainer).sqrt()
            for (which, norm, _), other in zip(unread, others.tolist(), strict=True):
                self._other_norms[which] = other
                self.clippable += math.isfinite(norm + other)
                self.clipped += math.isfinite(norm + other) and not math.isclose(
                    norm, other, rel_tol=1e-4
                )

    def scalars(self, trainer: Trainer, *, was_applied: bool) -> dict[str, float]:
        """Return what to log on the step that is ending."""
        self.read_clipping(trainer)
        scalars: dict[str, float] = {logged_keys.SKIPPED_STEPS: self.skipped}
        if self.clippable:
            scalars[logged_keys.CLIPPED_SHARE] = self.clipped / self.clippable
        if was_applied and self._norms:
            sides = [(norm, self._other_norms.get(i, norm)) for i, norm in self._norms.items()]
            scalars[logged_keys.GRADIENT_NORM] = math.hypot(*map(max, sides))
            if self._other_norms:
                scalars[logged_keys.CLIPPED_NORM] = math.hypot(*map(min, sides))
        return scalars
