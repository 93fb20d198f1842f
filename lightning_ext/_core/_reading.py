"""Bring many small tensors to the host with one wait for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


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
    norms = []
    for tensor in tensors:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        wide = torch.promote_types(values.dtype, torch.float32)
        norms.append(torch.linalg.vector_norm(values, dtype=wide))
    return [norm * norm for norm in read_numbers(norms)]
