"""Exact counting on an accelerator: few launches, no float64, and one wait for each pass.

The results are those of the namesakes in ``_host``. Tensors of one size are stacked, so a model's
many small tensors cost a few launches in all.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_ext._core import read_arrays, send
from lightning_ext.stats._histogram import Counts, Floats, round_up
from lightning_ext.stats._sample import Transform, chunks, prepared

CHUNK = 1 << 23

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def ranges(parts: Sequence[Tensor], transform: Transform | None) -> Floats:
    """Return ``[parts, 2]``: the least and greatest finite values, or ``inf`` and ``-inf``."""
    found = np.tile([np.inf, -np.inf], (len(parts), 1))
    queued = [(rows, block_range(block)) for rows, block in blocks(parts, transform)]
    for (rows, _), ends in zip(queued, read_arrays([ends for _, ends in queued]), strict=True):
        np.minimum.at(found[:, 0], rows, ends[:, 0])
        np.maximum.at(found[:, 1], rows, ends[:, 1])
    return found


def tally(
    parts: Sequence[Tensor], edges: Floats, peaks: Floats, transform: Transform | None
) -> tuple[Counts, Floats]:
    """Return each part's counts ``[parts, bins + 3]`` and sums ``[parts, 2]``.

    ``peaks`` holds the largest finite magnitude that each part may have.
    """
    # Squares leave float32's range long before the values do. Scaling by a power of two is exact.
    _, exponents = np.frexp(peaks)
    scales = np.ldexp(1.0, -exponents.clip(-126, 126))
    owners, results = [], list[Tensor]()
    for rows, block in blocks(parts, transform):
        owners.append(rows)
        results += block_tally(block, edges[rows], scales[rows])
    counts = np.zeros((len(parts), edges.shape[1] + 2), np.int64)
    sums = np.zeros((len(parts), 2))
    fetched = read_arrays(results)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows, more_counts, more_sums in zip(owners, fetched[::2], fetched[1::2], strict=True):
            counts[rows] += more_counts
            sums[rows] += more_sums
        return counts, sums / np.column_stack([scales, scales**2])


def blocks(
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


def block_range(block: Tensor) -> Tensor:
    """Return ``[rows, 2]``: each row's least and greatest finite values."""
    if not block.is_floating_point():
        return torch.stack([block.amin(1), block.amax(1)], dim=1)
    lows = block.nan_to_num(torch.inf, torch.inf, torch.inf).amin(1)
    highs = block.nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(1)
    return torch.stack([lows, highs], dim=1)


def block_tally(block: Tensor, edges: Floats, scales: Floats) -> tuple[Tensor, Tensor]:
    """Return each row's counts, and the sums of its values after multiplying them by its scale."""
    bins = edges.shape[1] - 1
    inner = torch.from_numpy(round_up(edges[:, 1:-1], _NUMPY_TYPES[block.dtype]))
    slots = torch.searchsorted(send(inner, block.device), block, right=True)
    slots.masked_fill_(block.isnan(), bins).masked_fill_(block.isinf(), bins + 1)
    # `bincount` would wait for the device to learn its own length. A block's counts fit int32.
    counts = slots.new_zeros((len(block), bins + 3), dtype=torch.int32)
    counts.scatter_add_(1, slots, counts.new_ones(()).expand_as(slots))
    counts[:, -1] = (block == 0).sum(1)

    factors = send(torch.from_numpy(scales.astype(np.float32)), block.device)
    scaled = block.nan_to_num(0.0, 0.0, 0.0) * factors.unsqueeze(1)
    return counts, torch.stack([scaled.sum(1), scaled.square().sum(1)], dim=1)
