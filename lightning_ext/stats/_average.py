"""Moving averages of totals and counts, noted cheaply on every step and worked out later."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_ext._utils.devices import read_numbers
from lightning_ext._utils.errors import InputError, check_count, check_fraction
from lightning_ext.stats._measure import Gather, alone
from lightning_ext.stats._sample import mask_beside, own_part, real

Number = Tensor | float

DEFAULT_DECAY = 0.95  # as in tensorpack's add_moving_summary
_RECENT_STEPS = 5


class MovingAverage:
    """A moving total over a moving count. With equal counts it is the debiased average.

    Example:
        >>> average = MovingAverage(decay=0.95, window=None)
        >>> for step, loss in enumerate([1.0, 2.0, 3.0]):
        ...     average.add(step, loss, 1)
        >>> round(average.value, 6)
        2.034181
    """

    def __init__(self, decay: float, window: int | None) -> None:
        self.decay, self.window = decay, window
        self.last_step = -1
        self.non_finite = 0
        self.first_bad_step: int | None = None
        self.bad_steps: list[int] = []  # the latest of those since the last good one
        # A total and a count for each step in the window, or one decayed pair.
        self.terms: deque[tuple[float, float]] = deque(maxlen=window or 1)

    def add(self, step: int, total: float, count: float) -> None:
        """Add to a step. A NaN or an infinity is counted, and otherwise left out."""
        if not math.isfinite(total + count):
            self.non_finite += 1
            self.first_bad_step = step if self.first_bad_step is None else self.first_bad_step
            if step not in self.bad_steps:
                self.bad_steps = [*self.bad_steps, step][-_RECENT_STEPS:]
            return
        if count and step not in self.bad_steps:
            self.bad_steps = []
        if step == self.last_step:
            past_total, past_count = self.terms.pop()
            total, count = past_total + total, past_count + count
        elif self.terms and not self.window:
            past_total, past_count = self.terms.pop()
            total, count = self.decay * past_total + total, self.decay * past_count + count
        self.terms.append((total, count))
        self.last_step = step

    @property
    def is_lost(self) -> bool:
        """Whether every recent step had a NaN or an infinity, so that no average is current."""
        recent = min(self.window or _RECENT_STEPS, _RECENT_STEPS) if self.terms else 1
        return len(self.bad_steps) >= recent

    @property
    def value(self) -> float:
        """The average. It is NaN while recent values are, and while the count is 0."""
        if self.is_lost:
            return math.nan
        count = sum(count for _, count in self.terms)
        return sum(total for total, _ in self.terms) / (count or math.nan)


class Averages:
    """Named moving averages. Noting a value does no arithmetic and never syncs with a device."""

    def __init__(self, decay: float | None, window: int | None) -> None:
        if decay is not None and window is not None:
            raise InputError(
                f"Both decay ({decay}) and window ({window}) are set, but an average is one or "
                "the other. Leave one out."
            )
        self.decay = DEFAULT_DECAY if decay is None else float(decay)
        self.window = None if window is None else check_count("window", window)
        check_fraction("decay", self.decay)
        self.series: dict[str, MovingAverage] = {}
        self._noted: list[tuple[int, str, float]] = []
        self._numbers: list[Number] = []
        self._left_out: set[int] = set()

    def note(self, name: str, step: int, total: Number, count: Number, factor: float = 1) -> None:
        """Keep ``total * factor`` and ``count`` for the next ``fold``. Tensors are not copied."""
        self._noted.append((step, name, factor))
        self._numbers += total, count

    def leave_out(self, step: int) -> None:
        """Drop a step's noted values. Any NaN among them is still counted."""
        self._left_out.add(step)

    def fold(self, gather: Gather = alone) -> None:
        """Read what was noted on every rank, and bring the averages up to date."""
        numbers = read_numbers(self._numbers)
        entries = list(zip(self._noted, numbers[::2], numbers[1::2], strict=True))
        self._noted, self._numbers = [], []
        everyone = [entry for rank in gather(entries) for entry in rank]
        for (step, name, factor), total, count in sorted(everyone, key=lambda entry: entry[0][0]):
            if step in self._left_out and math.isfinite(total + count):
                continue
            if name not in self.series:
                self.series[name] = MovingAverage(self.decay, self.window)
            self.series[name].add(step, total * factor, count)
        self._left_out.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return what has been folded, as plain values."""
        return {
            name: {
                "last_step": average.last_step,
                "non_finite": average.non_finite,
                "terms": [list(pair) for pair in average.terms],
            }
            | ({"bad_steps": average.bad_steps} if average.bad_steps else {})
            for name, average in self.series.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace everything, folded or not. An empty state starts from scratch."""
        self.series, self._noted, self._numbers = {}, [], []
        for name, stored in state.items():
            average = self.series[name] = MovingAverage(self.decay, self.window)
            average.last_step, average.non_finite = stored["last_step"], stored["non_finite"]
            average.bad_steps = list(stored.get("bad_steps", ()))
            average.terms.extend((total, count) for total, count in stored["terms"])


def total_and_count(value: Number, mask: Tensor | None = None) -> tuple[Number, Number]:
    """Return the sum and number of a value's unmasked elements, detached and safe to keep."""
    if not isinstance(value, Tensor):
        if mask is None and isinstance(value, int | float):
            return float(value), 1
        value = torch.as_tensor(value)
    values = own_part(value.detach() if value.requires_grad else value)
    if mask is None and values.ndim == 0 and not values.is_complex():
        return values.clone(), 1  # the caller may go on to change it in place
    values = real(values.to_dense())  # a sum in half precision would round or overflow
    if mask is None:
        return values.sum(), values.numel()
    keep = mask_beside(values, mask)
    return torch.where(keep, values, 0).sum(), keep.expand_as(values).sum()
