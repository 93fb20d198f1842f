"""A batch's values stay known on the host after it has moved, so that checking them is free.

A moved tensor carries the tensor that it was copied from. So each check runs where it does on a
CPU, on the same values. Whatever is computed or changed on the device has no such copy, and is not
checked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_ext._core._torch import version_of

_COPY = "_lightning_ext_host_copy"


def readable(tensor: Tensor) -> bool:
    """Say whether checking a tensor's values neither syncs with a device nor breaks a trace."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, without waiting where that is safe: not to MPS or the host."""
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


class KeepingHostCopies(TorchFunctionMode):
    """Inside it, each tensor that ``to`` moves off the CPU keeps its original."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (Tensor.to, Tensor.cuda) or not args[0].is_cpu or args[0].requires_grad:
            return func(*args, **kwargs or {})
        with torch.inference_mode(False):  # a tensor made in that mode counts no changes
            moved = func(*args, **kwargs or {})
        return _with_copy(moved, args[0]) if moved.dtype == args[0].dtype else moved


def host_copies(*tensors: Tensor | None) -> list[Any] | None:
    """Return the tensors as `readable` ones, if all are known on the host. ``None`` stays so."""
    if torch.compiler.is_compiling():
        return None
    copies = []
    for tensor in tensors:
        if tensor is not None and not readable(tensor):
            copy, version = getattr(tensor, _COPY, (None, None))
            if copy is None or tensor.is_inference() or version != version_of(tensor):
                return None
            tensor = copy
        copies.append(tensor)
    return copies


def to_host(tensor: Tensor) -> Tensor:
    """Return a tensor on the CPU. That syncs with the device, unless its values are known."""
    known: list[Tensor] | None = host_copies(tensor)
    return known[0] if known else tensor.cpu()


def derived(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Return ``function(*tensors)``, whose values are known on the host if theirs are."""
    if all(t is None or t.is_cpu for t in tensors) or (known := host_copies(*tensors)) is None:
        return function(*tensors)
    with torch.inference_mode(False):
        result = function(*tensors)
    return result if result.is_inference() else _with_copy(result, function(*known))


def _with_copy(tensor: Tensor, copy: Tensor) -> Tensor:
    if not tensor.is_cpu:
        setattr(tensor, _COPY, (copy, version_of(tensor)))
    return tensor
