"""Small reductions that stay on a tensor's device."""

from functools import reduce

import torch
from torch import Tensor

from lightning_ext._core import pieces

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16}


def _values(tensor: Tensor) -> Tensor:
    """Return the elements that this rank stores, as a plain dense tensor."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor, whose module takes a second to import
        tensor = tensor.to_local()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided and not tensor.is_nested else tensor.values()


def local_size(tensor: Tensor) -> int:
    """Count the elements that this rank stores."""
    return _values(tensor).numel()


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value, or NaN if there is one."""
    values = _values(tensor)
    if not values.numel():
        return (torch.zeros((), device=values.device),) * 2
    low, high = torch.aminmax(torch.view_as_real(values) if values.is_complex() else values)
    return low, high


def peak(tensor: Tensor) -> Tensor:
    """Return the largest magnitude, or NaN if there is one."""
    low, high = extremes(tensor)
    return torch.maximum(-low, high)


def peak_and_norm(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the peak, and the 2-norm in units of it, which neither overflows nor underflows."""
    values = _values(tensor)
    largest, wide = peak(values), torch.promote_types(values.dtype, torch.float32)
    first, *others = (torch.linalg.vector_norm(p / largest, dtype=wide) for p in pieces(values))
    return largest, reduce(torch.hypot, others, first)


def fingerprint(tensor: Tensor) -> Tensor:
    """Hash a tensor's bits, which shows the smallest update without keeping a copy.

    The square is there because a plain sum misses updates that cancel, as a softmax's biases' do.
    """

    def hashed(piece: Tensor) -> Tensor:
        values = piece.contiguous().view(-1)
        bits = values.view(_INTEGER_OF_SIZE.get(values.element_size(), torch.int32)).int()
        return (bits | 1).mul_(bits).sum(dtype=torch.int32)

    return reduce(torch.add, map(hashed, pieces(_values(tensor))))
