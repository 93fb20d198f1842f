"""A scalar over the steps of a run."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Series:
    """A scalar's values at increasing steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def finite(self) -> "Series":
        """Return the points that are neither NaN nor infinite."""
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])

    def thinned(self, points: int) -> "Series":
        """Keep about ``points``: the ends, and each stretch's extremes, so that spikes stay."""
        if len(self.steps) <= points:
            return self
        size = -(-len(self.steps) // (points // 2))
        # argmin and argmax both pick a NaN if there is one, so those stay too.
        blocks = np.pad(self.values, (0, -len(self.steps) % size), "edge").reshape(-1, size)
        starts = np.arange(len(blocks)) * size
        kept = [starts + blocks.argmin(1), starts + blocks.argmax(1), [0, len(self.steps) - 1]]
        index = np.unique(np.concatenate(kept))
        return Series(self.steps[index], self.values[index])

    def smoothed(self, window: int) -> "Series":
        """Return the mean of the finite values among each finite point's last ``window``."""
        finite = np.isfinite(self.values)
        # Not differences of a running sum, in which one huge loss would swamp all later ones.
        total, count = (
            np.convolve(part, np.ones(window))[: len(finite)]
            for part in (np.where(finite, self.values, 0), finite)
        )
        return Series(self.steps, total / np.where(finite, count, np.nan))
