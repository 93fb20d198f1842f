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
    owners, results = [], list[Tensor]()
    for rows, block in _blocks(parts, transform):
        owners.append((rows, block.shape[1]))
        is_finite = bool(finite[rows].all())
        results.append(_count(block, edges[rows], is_finite))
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


def _blocks(
    parts: Sequence[Tensor], transform: Transform | None
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield ``[rows, values]`` blocks of at most ``CHUNK`` values, with the part of each row."""
    alike: dict[tuple[int, torch.dtype, torch.device], list[int]] = {}
    for row, part in enumerate(parts):
        alike.setdefault((part.numel(), part.dtype, part.device), []).append(row)
    for (size, _, _), rows in alike.items():
        height = max(CHUNK // size, 1)
        for start in range(0, len(rows), height):
            taken = rows[start : start + height]
            if len(taken) > 1:
                yield taken, prepared(torch.stack([parts[r].flatten() for r in taken]), transform)
            else:
                for chunk in chunks(parts[taken[0]], CHUNK):
                    yield taken, prepared(chunk.contiguous(), transform).unsqueeze(0)


def _count(block: Tensor, edges: Floats, is_finite: bool) -> Tensor:
    """Return ``[rows, bins + 2]``: the bins, then NaNs and infinities."""
    (rows, size), bins = block.shape, edges.shape[1] - 1
    inner = torch.from_numpy(round_up(edges[:, 1:-1], _NUMPY_TYPES[block.dtype]))
    slots = torch.searchsorted(send(inner, block.device), block, right=True)
    if not is_finite:
        slots.masked_fill_(block.isnan(), bins).masked_fill_(block.isinf(), bins + 1)

    # `bincount` would wait for the device to learn its own length. Additions to one counter run
    # one after another, and most values may share a bin, so neighbours go to different lanes.
    depth = LANE * math.ceil(bins / 64)
    lanes = size // depth
    counts = slots.new_zeros((rows, bins + 2, max(lanes, 1)), dtype=torch.int32)
    even, rest = slots.split([lanes * depth, size % depth], dim=1)
    for index in (even.unflatten(1, (depth, lanes)), rest.unsqueeze(2)):
        if index.numel():
            counts.scatter_add_(1, index, counts.new_ones(()).expand_as(index))
    return counts.sum(2, dtype=torch.int32)


def _moments(block: Tensor, scales: Floats, is_finite: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's number of non-zeros, and its finite values' sum and norm after scaling."""
    values = block if block.is_floating_point() else block.float()
    not_zero = torch.linalg.vector_norm(values, 0, dim=1)  # float32 counts to CHUNK exactly
    if not is_finite:
        values = values.nan_to_num(0.0, 0.0, 0.0)
    if (scales != 1).any():
        values = values * send(torch.from_numpy(scales[:, None].astype(np.float32)), block.device)
    return not_zero, values.sum(1), torch.linalg.vector_norm(values, dim=1)
