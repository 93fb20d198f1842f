"""What counts as a spike: the rule, and the recent values that it goes by."""

from bisect import bisect_left, insort
from collections import deque
from typing import Any

# Steps. These and the shares in is_spike are rules of thumb, under which the healthy runs in the
# tests and the examples have no spike.
_RECENT, _FEWEST = 128, 20


class Level:
    """The recent values of a loss or a norm, by their quantiles, which outliers do not move."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._recent: deque[float] = deque(state["recent"] if state else ())
        self._sorted = sorted(self._recent)
        self._highest: float | None = state["highest"] if state else None

    def state(self) -> dict[str, Any]:
        """Return what the constructor takes."""
        return {"recent": list(self._recent), "highest": self._highest}

    @property
    def typical(self) -> float:
        """The median."""
        return self._sorted[len(self._sorted) // 2]

    @property
    def _high(self) -> float:
        return self._sorted[len(self._sorted) * 19 // 20]

    def add(self, value: float) -> None:
        """Take a step's value, unless it was a spike."""
        if len(self._recent) == _RECENT:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(value)
        insort(self._sorted, value)
        if len(self._recent) >= _FEWEST and (self._highest is None or self._high > self._highest):
            self._highest = self._high

    def is_spike(self, value: float, threshold: float) -> bool:
        """Say whether a value lies ``threshold`` spreads above the median.

        The spread reaches up to the 95th percentile, so batches may differ widely. It is at least
        a fifth of the way back to the highest that this was: once a run has converged, any hard
        batch is many times the median, and does no harm. That allowance is capped, for a run that
        started absurdly high. And the spread is at least a fifth of the median.

        Example:
            >>> level = Level()
            >>> for value in [1.0, 1.1, 0.9] * 10:
            ...     level.add(value)
            >>> level.is_spike(2.0, threshold=10), level.is_spike(4.0, threshold=10)
            (False, True)
        """
        if self._highest is None or len(self._sorted) < _FEWEST:
            return False
        high, typical = self._high, self.typical
        descent = min((self._highest - typical) / 5, max(20 * abs(high), 1))
        spread = max(high - typical, descent, abs(typical) / 5)
        return spread > 0 and value - typical > threshold * spread
