"""For work that must leave no trace: mark it, and put containers and their tensors back."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ext._core._torch import copy_all

Holder = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


class Snapshot:
    """What some containers hold, with the values of the tensors that are directly in them.

    Args:
        holders: The containers.
        to_host: Keep the values on the CPU, which spares an accelerator's memory but waits for it.
    """

    def __init__(self, holders: Iterable[Holder], *, to_host: bool = False) -> None:
        self._holders, self._to_host = list(holders), to_host
        self._copies: list[Tensor] = []
        self._layout: list[object] = []
        self.retake()

    def retake(self) -> None:
        """Take it again, into the same memory and with few launches if the shapes allow."""
        self._contents = [holder.copy() for holder in self._holders]
        held = (v for c in self._contents for v in (c.values() if isinstance(c, dict) else c))
        self._tensors = list({id(v): v for v in held if _has_values(v)}.values())
        values = list(map(_values, self._tensors))
        layout: list[object] = [(v.device, v.dtype, v.shape) for v in values]
        if layout != self._layout:
            self._layout = layout
            self._copies = [v.to("cpu" if self._to_host else v.device, copy=True) for v in values]
            return
        alike = defaultdict(list)
        for copy, value in zip(self._copies, values, strict=True):
            alike[value.device, value.dtype].append((copy, value))
        for pairs in alike.values():
            copy_all(*zip(*pairs, strict=True))

    def restore(self) -> None:
        """Undo every change since. It waits for the device."""
        for holder, content in zip(self._holders, self._contents, strict=True):
            _refill(holder, content)
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            values = _values(tensor)
            old = copy.to(values.device)
            if values.shape != old.shape:
                tensor.data = old.clone()
            elif not torch.equal(values, old) and not _is_expanded(values):
                values.copy_(old)


def _refill(holder: Any, content: Any) -> None:
    if isinstance(holder, dict):  # never emptied: another thread may be reading an object's
        for key in holder.keys() - content.keys():
            del holder[key]
        holder.update(content)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(content)


def _has_values(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
    return is_plain and not value.is_inference()


def _values(tensor: Any) -> Tensor:
    """Return this rank's elements, in a tensor whose changes autograd does not count."""
    values: Tensor = (tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor).data
    return values


def _is_expanded(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


_REHEARSING = ContextVar("rehearsing", default=False)


@contextmanager
def rehearsing() -> Iterator[None]:
    """Mark what runs in the block as no part of the training, so that nothing records it."""
    token = _REHEARSING.set(True)
    try:
        yield
    finally:
        _REHEARSING.reset(token)


def is_rehearsing() -> bool:
    """Say whether this call is inside `rehearsing`."""
    return _REHEARSING.get()
