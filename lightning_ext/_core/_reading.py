"""Bring many small tensors to the host with one device sync."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._core._torch import norms_of

_MOST_AT_ONCE = 2**22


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
    read = iter(read_numbers([norm for own in by_tensor for norm in own]))
    return [sum(norm * norm for norm in islice(read, len(own))) for own in by_tensor]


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


def norms(tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Return unread float32 norms on ``device``, whose squares add up to the tensors' own."""
    if all(t.dtype is torch.float32 and t.device == device and not t.is_sparse for t in tensors):
        return norms_of(list(tensors), torch.float32) if tensors else ()
    parts = (piece for tensor in tensors for piece in _dense_pieces(tensor))
    real = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
    found = []
    for positions in _groups(real):
        wide = torch.promote_types(real[positions[0]].dtype, torch.float32)
        alike = torch.stack(tuple(norms_of([real[p] for p in positions], wide)))
        found.append(torch.linalg.vector_norm(alike).float().to(device))
    return found


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the sum of all their squares, likewise."""
    found = tuple(norms(tensors, device))
    return (
        torch.stack(found).detach().square().sum()
        if found
        else torch.zeros((), dtype=torch.float32, device=device)
    )
