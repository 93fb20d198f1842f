"""Tell when a loss has stopped falling, rises, or falls without bound."""

import itertools
import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

_FIRST = 5


class Course:
    """A run's first losses, and its latest.

    Args:
        patience: How many steps it must have seen. It judges by the last three quarters of as many.
    """

    def __init__(self, patience: int) -> None:
        self.steps = 0
        self._patience = patience
        self._first: list[float] = []
        self._recent: deque[float] = deque(maxlen=max(patience * 3 // 4, 6))
        self._highest = -math.inf

    def add(self, losses: list[float]) -> None:
        """Take the next steps' losses. Those of 0 had nothing to count."""
        real = [loss for loss in losses if loss and math.isfinite(loss)]
        self.steps += len(real)
        self._first += itertools.islice(real, _FIRST - len(self._first))
        self._recent += real
        self._highest = max([self._highest, *real])

    @property
    def start(self) -> float:
        """The very first loss."""
        return self._first[0]

    @property
    def level(self) -> float:
        """The latest steps' mean."""
        return float(self._parts(3)[-1].mean())

    @property
    def mean(self) -> float:
        """That of all recent steps."""
        return float(np.mean(self._recent))

    def is_below(self, level: float) -> bool:
        """Say whether the latest steps are, beyond their noise."""
        return _is_above(np.array([level]), self._parts(3)[-1])

    @property
    def is_positive(self) -> bool:
        """Whether all recent ones are, as a distance to a target is and a policy's gain is not."""
        return min(self._recent) > 0

    @property
    def has_blown_up(self) -> bool:
        """Whether it has been far above its start."""
        return self._highest > 3 * abs(self.start) and self._highest > self.start

    def fails_to_fall(self, *, sees_rows_again: bool) -> bool:
        """Say whether it has stood still or risen. Rows that return are memorised a little."""
        if self.steps < max(self._patience, 6):
            return False
        # Coming back from above the start is no progress.
        if self.level > (0.8 * self.start if self.has_blown_up else max(self._first)):
            return True
        earlier, later = self._parts(2)
        is_slight = earlier.mean() - later.mean() < 0.02 * abs(later.mean())
        return not _is_above(earlier, later) or (sees_rows_again and is_slight)

    @property
    def rises(self) -> bool:
        """Whether it is well above its start, and each third of the latest steps above the last."""
        first, second, third = (np.arcsinh(part / abs(self.start)) for part in self._parts(3))
        is_high = self.level > max(self._first) + abs(self.start)
        return is_high and _is_above(second, first) and _is_above(third, second)

    @property
    def has_no_floor(self) -> bool:
        """Whether it was negative from the start, is now ten times that, and is not slowing."""
        if self.steps < max(self._patience, 6) or self._highest >= 0:
            return False
        first, second, third = self._parts(3)
        keeps_pace = second.mean() - third.mean() > 0.8 * (first.mean() - second.mean())
        is_far = self.level < min(10 * self.start, -2)  # a similarity or an overlap ends at -1
        return is_far and keeps_pace and _is_above(first, second) and _is_above(second, third)

    def _parts(self, count: int) -> list[NDArray[np.float64]]:
        return np.array_split(np.array(self._recent), min(count, len(self._recent)))


def _is_above(higher: NDArray[np.float64], lower: NDArray[np.float64]) -> bool:
    """Compare the means, by three standard errors."""
    error = math.sqrt(higher.var() / len(higher) + lower.var() / len(lower))
    return bool(higher.mean() - lower.mean() > 3 * error)
