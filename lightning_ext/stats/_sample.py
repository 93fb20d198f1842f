"""The values behind one histogram, and how any tensor becomes plain real numbers."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_ext._utils.devices import send
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.masks import align_mask

T = TypeVar("T")
Transform = Callable[[Tensor], Tensor]

DEVICE_BUDGET = 256 << 20
"""How many bytes of copies a ``Pool`` may keep on an accelerator."""

_WIDE_INTEGERS = {torch.int32, torch.uint32, torch.int64}


def on_host(tensor: Tensor) -> bool:
    """Say whether a tensor takes the CPU's path. The other path never syncs with the device."""
    return tensor.is_cpu


def is_sharded(tensor: Tensor) -> bool:
    """Say whether a tensor is a ``DTensor``, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Tensor) -> Tensor:
    """Return the values of a ``DTensor`` that this rank answers for, so that each counts once."""
    if not is_sharded(tensor):
        return tensor
    sharded: Any = tensor.detach()
    if any(placement.is_partial() for placement in sharded.placements):
        replicate = import_module("torch.distributed.tensor").Replicate()
        whole = [replicate if p.is_partial() else p for p in sharded.placements]
        sharded = sharded.redistribute(placements=whole)
    local: Tensor = sharded.to_local()
    place = zip(sharded.placements, sharded.device_mesh.get_coordinate() or (), strict=False)
    return local.new_empty(0) if any(p.is_replicate() and at for p, at in place) else local


@dataclass
class Sample:
    """Tensors whose values are counted together.

    Attributes:
        parts: Dense tensors of any shape, none of them empty.
        zeros: How many zeros sparse tensors left out of ``parts``.
        hidden: Counts of the NaNs in ``parts`` that stand for masked values.
    """

    parts: list[Tensor] = field(default_factory=list)
    zeros: int = 0
    hidden: list[Tensor] = field(default_factory=list)

    def add(self, tensor: Tensor, mask: Tensor | None = None, *, copy: bool = False) -> "Sample":
        """Add the values where ``mask`` is true; with ``copy``, as they are at this moment."""
        if is_sharded(tensor):
            raise InputError(
                "The tensor is a DTensor, of which this rank may hold only a part. Call "
                "full_tensor() on every rank, and pass the result."
            )
        values = tensor.detach() if tensor.requires_grad else tensor
        if values.is_quantized:
            values = values.dequantize()
        if mask is not None:
            values, copy = self._select(values.to_dense(), mask), False
        elif values.layout != torch.strided:
            if values.is_sparse:
                values = values.coalesce()
            values = values.values()
            self.zeros += tensor.numel() - values.numel()
        if values.numel():
            self.parts.append(values.clone() if copy else values)
        return self

    def _select(self, values: Tensor, mask: Tensor) -> Tensor:
        keep = mask_beside(values, mask)
        if on_host(values):
            return values[keep.reshape(mask.shape)]
        # Selecting would wait for the device to say how many values are left.
        values = real(values) if values.is_complex() else values
        selected = torch.where(keep, values.to(_with_nan(values.dtype)), torch.nan)
        self.hidden.append((~keep).sum() * (values.numel() // max(keep.numel(), 1)))
        return selected


def _with_nan(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which masked values are kept on a device."""
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32


class Pool:
    """Copies of one step's tensors, by name, kept until the step ends."""

    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}
        self._device_bytes = 0

    def add(self, name: str, tensor: Tensor, mask: Tensor | None) -> None:
        """Copy a tensor: a later layer may overwrite it. Past the budget, copy it to the host."""
        tensor = own_part(tensor)
        sample = self.samples.setdefault(name, Sample())
        if not on_host(tensor):
            dtype = tensor.dtype if mask is None else _with_nan(tensor.dtype)
            self._device_bytes += tensor.numel() * dtype.itemsize
            if self._device_bytes > DEVICE_BUDGET:
                tensor = tensor.detach().cpu()
        with_host_fallback(
            lambda: sample.add(tensor, mask, copy=True),
            lambda: sample.add(tensor.detach().cpu(), mask),
        )


def with_host_fallback(on_device: Callable[[], T], on_host: Callable[[], T]) -> T:
    """Return ``on_device()``, or if that runs out of memory, ``on_host()`` with a warning.

    Either way there is a result, so this rank still joins the others' collectives.
    """
    with contextlib.suppress(torch.OutOfMemoryError):
        return on_device()
    warnings.warn(
        "The device has no memory left for summaries, so they are computed on the CPU, which is "
        "slow. Log fewer tensors with include, or leave more memory free.",
        stacklevel=1,
    )
    return on_host()


def mask_beside(values: Tensor, mask: Tensor) -> Tensor:
    """Return a user's mask, checked, on the device of ``values`` and ready to broadcast."""
    keep = align_mask(mask, values.shape, to="the tensor")
    return send(keep, values.device)


def real(values: Tensor) -> Tensor:
    """Return float32, float64 or int64, whichever holds the values; complex ones by magnitude."""
    if values.dtype in (torch.float32, torch.float64):
        return values
    if values.is_complex():
        return real(values.abs())
    if values.dtype == torch.uint64 and on_host(values):
        return values.double()
    return values.long() if values.dtype in _WIDE_INTEGERS else values.float()


def chunks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Yield flat pieces of at most ``size`` values, never copying more than one piece."""
    if tensor.numel() <= size:
        yield tensor.reshape(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    else:
        rows = size // (tensor.numel() // len(tensor))
        for piece in tensor.split(rows) if rows else tensor.unbind():
            yield from chunks(piece, size)


def prepared(values: Tensor, transform: Transform | None) -> Tensor:
    """Return the numbers to count: ``real`` values, after the transform if there is one."""
    return real(values) if transform is None else transform(real(values))
