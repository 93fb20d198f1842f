"""Exact counting on an accelerator: few launches, no float64, and one sync for each pass.

The results are those of the namesakes in ``_host``. Tensors of one size are stacked, so a model's
many small tensors cost a few launches in all. Only tensors that hold a NaN or an infinity pay for
the passes that leave those out.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._utils.devices import read_arrays, send
from lightning_ext.stats._histogram import Counts, Floats, round_up
from lightning_ext.stats._sample import Transform, chunks, prepared

CHUNK = 1 << 23  # values at once, which bounds the memory, and which float32 counts exactly
LANE = 256
"""How many values share a set of up to 64 counters."""

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}
_SAFE_EXPONENT = 32  # within it, float32 holds the sum of a block's squares

Flags = NDArray[np.bool_]


def ranges(parts: Sequence[Tensor], transform: Transform | None) -> tuple[Floats, Flags]:
    """Return ``[parts, 2]``, the least and greatest finite values, and if each part has no other.

    A part with no finite value gets ``inf`` and ``-inf``.
    """
    found = _extremes(parts, transform, finite_only=False)
    finite: Flags = np.isfinite(found[:, 0]) & np.isfinite(found[:, 1])
    spoilt = np.flatnonzero(~finite).tolist()
    found[spoilt] = _extremes([parts[row] for row in spoilt], transform, finite_only=True)
    return found, finite


def _extremes(parts: Sequence[Tensor], transform: Transform | None, *, finite_only: bool) -> Floats:
    owners, results = [], list[Tensor]()
    for rows, block in _blocks(parts, transform):
        owners.append(rows)
        if finite_only:
            results.append(block.nan_to_num(math.inf, math.inf, math.inf).amin(1))
            results.append(block.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1))
        else:
            results += block.aminmax(dim=1)
    found, fetched = np.tile([np.inf, -np.inf], (len(parts), 1)), read_arrays(results)
    for rows, lows, highs in zip(owners, fetched[::2], fetched[1::2], strict=True):
        found[rows, 0] = np.minimum(found[rows, 0], lows)
        found[rows, 1] = np.maximum(found[rows, 1], highs)
    return found


def tally(
    parts: Sequence[Tensor],
    edges: Floats,
    peaks: Floats,
    finite: Flags,
    transform: Transform | None,
) -> tuple[Counts, Floats]:
    """Return each part's counts ``[parts, bins + 3]`` and sums ``[parts, 2]``.

    ``peaks`` holds the largest finite magnitude that each part may have, and ``finite`` is from
    `ranges`.
    """
    # Squares leave float32's range long before the values do. Scaling by a power of two is exact.
    _, exponents = np.frexp(peaks)
    scales = np.ldexp(1.0, -exponents.clip(-126, 126) * (abs(exponents) > _SAFE_EXPONENT))
    # All edges go to the device at once, in an order in which each block's lie together.
    order = [row for rows in _alike(parts).values() for row in rows]
    place = {row: position for position, row in enumerate(order)}
    counters: dict[object, _Counter] = {}
    owners, results = [], list[Tensor]()
    for rows, block in _blocks(parts, transform):
        owners.append((rows, block.shape[1]))
        is_finite = bool(finite[rows].all())
        if (kind := (block.dtype, block.device)) not in counters:
            counters[kind] = _Counter(edges[order], block)
        results.append(counters[kind].count(block, place[rows[0]], is_finite))
        results += _moments(block, scales[rows], is_finite)

    counts = np.zeros((len(parts), edges.shape[1] + 2), np.int64)
    sums = np.zeros((len(parts), 2))
    fetched = iter(read_arrays(results))
    with np.errstate(over="ignore", invalid="ignore"):
        for rows, size in owners:
            binned, not_zero, total, norm = (next(fetched) for _ in range(4))
            counts[rows] += np.column_stack([binned, size - not_zero.astype(np.int64)])
            sums[rows] += np.column_stack([total, norm.astype(np.float64) ** 2])
        return counts, sums / np.column_stack([scales, scales**2])


def _alike(parts: Sequence[Tensor]) -> dict[tuple[int, torch.dtype, torch.device], list[int]]:
    alike: dict[tuple[int, torch.dtype, torch.device], list[int]] = {}
    for row, part in enumerate(parts):
        alike.setdefault((part.numel(), part.dtype, part.device), []).append(row)
    return alike


def _blocks(
    parts: Sequence[Tensor], transform: Transform | None
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield ``[rows, values]`` blocks of at most ``CHUNK`` values, with the part of each row."""
    for (size, _, _), rows in _alike(parts).items():
        height = max(CHUNK // size, 1)
        for start in range(0, len(rows), height):
            taken = rows[start : start + height]
            if len(taken) > 1:
                yield taken, prepared(torch.stack([parts[r].flatten() for r in taken]), transform)
            else:
                for chunk in chunks(parts[taken[0]], CHUNK):
                    yield taken, prepared(chunk.contiguous(), transform).unsqueeze(0)


class _Counter:
    """Counts blocks of one dtype and device, which share their edges' copy and their zeros."""

    def __init__(self, edges: Floats, like: Tensor) -> None:
        inner = torch.from_numpy(round_up(edges[:, 1:-1], _NUMPY_TYPES[like.dtype]))
        self._inner = send(inner, like.device)
        self._one = like.new_ones((), dtype=torch.int32)
        self._spare = self._one.expand(0)

    def count(self, block: Tensor, first_row: int, is_finite: bool) -> Tensor:
        """Return ``[rows, bins + 2]``: the bins, then NaNs and infinities."""
        (rows, size), bins = block.shape, self._inner.shape[1] + 1
        slots = torch.searchsorted(self._inner.narrow(0, first_row, rows), block, right=True)
        if not is_finite:
            slots.masked_fill_(block.isnan(), bins).masked_fill_(block.isinf(), bins + 1)

        # `bincount` would wait for the device to learn its own length. Additions to one counter run
        # one after another, and most values may share a bin, so neighbours go to different lanes.
        depth = LANE * math.ceil(bins / 64)
        lanes = size // depth
        counts = self._zeros(rows, bins + 2, max(lanes, 1))
        even, rest = slots.split([lanes * depth, size % depth], dim=1)
        for index in (even.unflatten(1, (depth, lanes)), rest.unsqueeze(2)):
            if index.numel():
                counts.scatter_add_(1, index, self._one.expand_as(index))
        return counts.sum(2, dtype=torch.int32)

    def _zeros(self, *shape: int) -> Tensor:
        if (size := math.prod(shape)) > len(self._spare):
            self._spare = self._one.new_zeros(max(size, CHUNK // 8))
        taken, self._spare = self._spare.split([size, len(self._spare) - size])
        zeros: Tensor = taken.view(shape)
        return zeros


def _moments(block: Tensor, scales: Floats, is_finite: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's number of non-zeros, and its finite values' sum and norm after scaling."""
    values = block if block.is_floating_point() else block.float()
    not_zero = torch.linalg.vector_norm(values, 0, dim=1)  # float32 counts to CHUNK exactly
    if not is_finite:
        values = values.nan_to_num(0.0, 0.0, 0.0)
    if (scales != 1).any():
        values = values * send(torch.from_numpy(scales[:, None].astype(np.float32)), block.device)
    return not_zero, values.sum(1), torch.linalg.vector_norm(values, dim=1)
