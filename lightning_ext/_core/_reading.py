"""Bring many small tensors to the host with one wait for the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._core._torch import norms_of

_LARGE, _MOST_AT_ONCE = 2**14, 2**22


def _groups(tensors: Sequence[Tensor]) -> list[list[int]]:
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(position)
    return list(alike.values())


def read_arrays(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Return each tensor as an array, copying once for each device and dtype."""
    arrays = {}
    for positions in _groups(tensors):
        joined = torch.cat([tensors[p].flatten() for p in positions]).cpu().numpy()
        start = 0
        for p in positions:
            arrays[p] = joined[start : start + tensors[p].numel()].reshape(tensors[p].shape)
            start += tensors[p].numel()
    return [arrays[p] for p in range(len(tensors))]


def read_numbers(values: Sequence[Tensor | float]) -> list[float]:
    """Return 0-dim tensors and plain numbers as floats, copying once for each device and dtype."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    numbers: dict[int, float] = {}
    for positions in _groups(tensors):
        joined = torch.stack([tensors[p] for p in positions]).tolist()
        numbers.update(zip(positions, joined, strict=True))
    fetched = (numbers[p] for p in range(len(tensors)))
    return [float(next(fetched) if isinstance(value, Tensor) else value) for value in values]


def read_squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Return each tensor's sum of squares, NaN or infinite if any of its values is."""
    by_tensor = [[_norm(piece) for piece in _dense_pieces(tensor)] for tensor in tensors]
    norms = iter(read_numbers([norm for own in by_tensor for norm in own]))
    return [sum(norm * norm for norm in islice(norms, len(own))) for own in by_tensor]


def _norm(values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def pieces(values: Tensor) -> Iterator[Tensor]:
    """Yield views that are small enough for temporary copies."""
    if values.numel() <= _MOST_AT_ONCE:
        yield values
        return
    longest = max(range(values.ndim), key=values.size)
    for piece in values.chunk(math.ceil(values.numel() / _MOST_AT_ONCE), longest):
        yield from pieces(piece)


def _dense_pieces(tensor: Tensor) -> Iterable[Tensor]:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    # For the norm of a narrower type, a CPU makes a float32 copy.
    return pieces(values) if values.is_cpu and values.itemsize < 4 else [values]


def squared_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return the sum of all their squares, as float32 on ``device``, without reading it."""
    squares, others = [], []
    for values in (piece for tensor in tensors for piece in _dense_pieces(tensor)):
        if values.numel() >= _LARGE and values.is_cpu and values.dtype == torch.float32:
            flat = values.reshape(-1)
            squares.append(flat.dot(flat))  # several times as fast as a CPU's norm
        else:
            others.append(torch.view_as_real(values) if values.is_complex() else values)
    for positions in _groups(others):
        wide = torch.promote_types(others[positions[0]].dtype, torch.float32)
        norms = torch.stack(tuple(norms_of([others[p] for p in positions], wide)))
        squares.append(norms.dot(norms).float())
    on_device = [square.to(device) for square in squares] or [torch.zeros((), device=device)]
    return torch.stack(on_device).sum().detach()
