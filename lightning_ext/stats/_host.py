"""Exact counting on a CPU, in pieces that stay in the cache.

Large tensors are scaled to bin numbers and counted. Small ones are packed, so that one call serves
many. Whatever scaling cannot count exactly is sorted, which is exact by construction.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext.stats._histogram import Counts, Floats, round_up
from lightning_ext.stats._sample import Transform, chunks, prepared

CHUNK = 1 << 18  # values at once: 1 MiB of float32, which a core's cache can hold
SMALL = 1 << 13  # tensors up to this size are counted together, to save calls

Values = NDArray[Any]
Rows = NDArray[np.intp]
Scaling = Callable[[Floats], None]


def ranges(parts: Sequence[Tensor], transform: Transform | None) -> Floats:
    """Return ``[parts, 2]``: the least and greatest finite values, or ``inf`` and ``-inf``."""
    found = np.tile([np.inf, -np.inf], (len(parts), 1))
    for rows, values, bounds in _packs(parts, transform):
        starts = bounds[:-1]
        ends = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
        found[rows] = ends.T
        for i in np.flatnonzero(~np.isfinite(ends).all(axis=0)):
            found[rows[i]] = _finite_range(values[bounds[i] : bounds[i + 1]])
    for row, part in enumerate(parts):
        if part.numel() > SMALL:
            lows, highs = zip(*map(_finite_range, _pieces(part, transform)), strict=True)
            found[row] = min(lows), max(highs)
    return found


def tally(
    parts: Sequence[Tensor], edges: Floats, transform: Transform | None
) -> tuple[Counts, Floats]:
    """Count each part between its row of ``edges``.

    Returns:
        ``[parts, bins + 3]``: the bins, then NaNs, infinities and zeros. ``[parts, 2]``: the sum
        of the finite values and of their squares.
    """
    counts = np.zeros((len(parts), edges.shape[1] + 2), np.int64)
    sums = np.zeros((len(parts), 2))
    with np.errstate(over="ignore", invalid="ignore"):
        for rows, values, bounds in _packs(parts, transform):
            counts[rows], sums[rows] = _by_sorting(values, bounds, edges[rows])
        for row, part in enumerate(parts):
            if part.numel() > SMALL:
                _tally_large(_pieces(part, transform), edges[row], counts[row], sums[row])
    return counts, sums


def _pieces(part: Tensor, transform: Transform | None) -> Iterator[Values]:
    return (prepared(chunk.cpu(), transform).numpy(force=True) for chunk in chunks(part, CHUNK))


def _packs(
    parts: Sequence[Tensor], transform: Transform | None
) -> Iterator[tuple[Rows, Values, Rows]]:
    """Yield small parts joined: which ones, a copy of their values, and where each one lies."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    sizes = np.array([part.numel() for part in parts])
    for row in np.flatnonzero(sizes <= SMALL).tolist():
        by_dtype.setdefault(parts[row].dtype, []).append(row)
    for listed in by_dtype.values():
        cuts = np.flatnonzero(np.diff(sizes[listed].cumsum() // CHUNK)) + 1
        for rows in np.split(np.array(listed), cuts):
            joined = torch.cat([parts[row].cpu().flatten() for row in rows.tolist()])
            bounds = np.concatenate([[0], sizes[rows].cumsum()])
            yield rows, prepared(joined, transform).numpy(force=True), bounds


def _finite_range(values: Values) -> tuple[float, float]:
    low, high = map(float, torch.from_numpy(values).aminmax())
    if -np.inf < low <= high < np.inf:
        return low, high
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))


def _by_sorting(values: Values, bounds: Rows, edges: Floats) -> tuple[Counts, Floats]:
    """Tally the runs of ``values`` between ``bounds``, sorting each run in place."""
    # One search in a sorted run finds how many values lie below each of these. NaN sorts last.
    probes = np.empty((len(edges), edges.shape[1] + 3))
    probes[:, :-3] = edges
    probes[:, -4:] = np.inf, np.nan, 0.0, np.nextafter(0.0, 1.0)
    if values.dtype == np.int64:
        values = values.astype(np.float64)
    probes = round_up(probes, values.dtype)
    probes[:, 0] = np.finfo(values.dtype).min
    below = np.empty(probes.shape, np.int64)
    limits = bounds.tolist()
    for row, probe in enumerate(probes):
        run = values[limits[row] : limits[row + 1]]
        run.sort()
        below[row] = run.searchsorted(probe)
    finite_end, nan_start, negatives, not_positive = below[:, -4:].T
    nans, infinities = np.diff(bounds) - nan_start, below[:, 0] + nan_start - finite_end
    counts = np.column_stack([np.diff(below[:, :-3]), nans, infinities, not_positive - negatives])

    wide = values.astype(np.float64)
    if nans.any() or infinities.any():
        wide[~np.isfinite(wide)] = 0.0
    totals = np.add.reduceat(wide, bounds[:-1])
    return counts, np.column_stack([totals, np.add.reduceat(np.square(wide, wide), bounds[:-1])])


def _exact_scaling(edges: Floats) -> Scaling | None:
    """Return an in-place formula whose integer part is the bin of every float32, if there is one.

    No formula here decreases as its input grows, so one is right everywhere if it is right for the
    two float32 values around each edge. The maximum may come out one past the last bin.
    """
    bins = len(edges) - 1
    if bins > np.iinfo(np.int16).max:
        return None
    width = (edges[-1] - edges[0]) / bins

    def by_multiplying(x: Floats) -> None:
        x *= 1 / width
        x += 1e-12 - edges[0] / width  # rounding can leave a value on an edge just short of it

    def around_zero(x: Floats) -> None:
        # With an edge at zero, adding first would lose the sign of the tiniest values.
        x /= width
        np.floor(x, out=x)
        x -= np.rint(edges[0] / width)

    first = round_up(edges[:-1], np.float32)
    last = np.nextafter(first[1:], np.float32(-np.inf))
    wanted = np.concatenate([np.arange(bins), np.arange(bins - 1)])
    for scaling in (by_multiplying, around_zero):
        probes = np.concatenate([first, last, edges[-1:]])
        scaling(probes)
        if (np.trunc(probes[:-1]) == wanted).all() and probes[-1] < bins + 1:
            return scaling
    return None


def _tally_large(pieces: Iterator[Values], edges: Floats, counts: Counts, sums: Floats) -> None:
    """Add the pieces of one tensor to its ``counts`` and ``sums``."""
    bins = len(edges) - 1
    scaling = _exact_scaling(edges)
    scaled = torch.zeros(bins + 1, dtype=torch.int64, device="cpu")
    buffer = np.empty(CHUNK)
    for values in pieces:
        wide = buffer[: len(values)]
        np.copyto(wide, values)
        total = np.einsum("i->", wide)
        if scaling is None or values.dtype != np.float32 or not np.isfinite(total):
            whole = np.array([0, len(values)])
            more_counts, more_sums = _by_sorting(values.copy(), whole, edges[None])
            counts += more_counts[0]
            sums += more_sums[0]
            continue
        sums += total, wide @ wide
        counts[-1] += np.count_nonzero(values == 0)
        scaling(wide)
        numbers = wide.astype(np.uint8 if bins < 256 else np.int16)
        scaled += torch.bincount(torch.from_numpy(numbers), minlength=bins + 1)
    counts[:bins] += scaled.numpy()[:bins]
    counts[bins - 1] += scaled.numpy()[bins]
