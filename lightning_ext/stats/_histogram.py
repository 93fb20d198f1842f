"""A histogram's values on the host, and the choice of its edges."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from lightning_ext._utils.errors import check_choice

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]
Statistic = Literal["mean", "rms", "norm", "min", "max", "zero_share", "nan_count", "inf_count"]
STATISTICS: tuple[Statistic, ...] = get_args(Statistic)


@dataclass(frozen=True, eq=False)
class Histogram:
    """The distribution of a tensor's finite values, and how many were not finite.

    A statistic that needs a finite value is NaN when there is none.

    Attributes:
        edges: ``[bins + 1]``, increasing. A bin holds its left edge, and the last bin both.
        counts: ``[bins]``.
        nan_count: How many values were NaN.
        inf_count: How many were infinite, of either sign.
        zero_count: How many were zero. They are in ``counts`` too.
        min: The smallest finite value.
        max: The largest finite value.
        sum: The sum of the finite values.
        sum_squares: The sum of their squares.

    Example:
        >>> import torch
        >>> from lightning_ext.stats import histogram
        >>> found = histogram(torch.tensor([0.0, 3.0, torch.nan]))
        >>> found.count, found.mean, found.nan_count
        (2, 1.5, 1)
    """

    edges: Floats
    counts: Counts
    nan_count: int
    inf_count: int
    zero_count: int
    min: float
    max: float
    sum: float
    sum_squares: float

    @property
    def count(self) -> int:
        """How many values were finite."""
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        """The mean of the finite values."""
        return self.sum / (self.count or math.nan)

    @property
    def rms(self) -> float:
        """The root mean square of the finite values."""
        return math.sqrt(self.sum_squares / (self.count or math.nan))

    @property
    def norm(self) -> float:
        """The Euclidean norm of the finite values."""
        return math.sqrt(self.sum_squares)

    @property
    def zero_share(self) -> float:
        """The share of all values, finite or not, that were zero."""
        return self.zero_count / (self.count + self.nan_count + self.inf_count or math.nan)


def check_statistics(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return the names as a tuple, and refuse one that a ``Histogram`` does not have."""
    listed = (names,) if isinstance(names, str) else tuple(names)
    for name in listed:
        check_choice(f"An entry of {argument}", name, STATISTICS)
    return listed


def equal_edges(low: Floats, high: Floats, bins: int) -> Floats:
    """Return ``[n, bins + 1]`` edges for ``n`` ranges: NumPy's, wherever NumPy has an answer."""
    empty, constant = low > high, low == high
    low = np.where(empty, 0.0, low - 0.5 * constant)
    high = np.where(empty, 1.0, high + 0.5 * constant)
    with np.errstate(over="ignore", invalid="ignore"):
        edges: Floats = np.arange(bins + 1) * ((high - low) / bins)[:, None] + low[:, None]
    edges[:, -1] = high
    for row in np.flatnonzero(~(edges[:, 1:] > edges[:, :-1]).all(axis=1)):
        edges[row] = _awkward_edges(float(low[row]), float(high[row]), bins)
    return edges


def _awkward_edges(low: float, high: float, bins: int) -> Floats:
    """Return edges for a range whose width overflows, or is too narrow to cut into ``bins``."""
    if math.isinf(high - low):
        edges = np.linspace(low / 4, high / 4, bins + 1) * 4
        edges[[0, -1]] = low, high
        return edges
    width = 4 * math.ulp(max(abs(low), abs(high)))
    steps = np.arange(bins + 1) * max(width, 2 * (high - low) / bins)
    # Growing towards zero cannot overflow.
    return high - steps[::-1] if high > 0 else low + steps


def round_up(edges: Floats, dtype: Any) -> NDArray[Any]:
    """Return, for each edge, the smallest value of ``dtype`` that is not below it.

    Comparing values of that type with these gives the same answers as comparing them with the
    float64 edges, so counts are exact with no conversion of the values.
    """
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return np.clip(np.ceil(edges), limits.min, np.nextafter(limits.max, 0)).astype(dtype)
    with np.errstate(over="ignore"):
        nearest = edges.astype(dtype)
    # A float's bits count its distance from zero. This is `nextafter`, several times faster.
    bits = nearest.view(f"i{nearest.itemsize}")
    bits += (nearest < edges) * np.where(bits < 0, np.int8(-1), np.int8(1))
    return nearest
