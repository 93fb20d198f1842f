"""Save and put back what a step changes: the random generators, containers and their tensors."""

import math
import random
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_ext._compat.torch import copy_all, registries
from lightning_ext._utils.devices import read_numbers, squared_norm

Holder = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_MOST_SEARCHED = 10_000
_LARGEST_ATTRIBUTE = 2**28  # bytes. A larger tensor that is no weight is data.


_IN_RERUN = ContextVar("in_rerun", default=False)


class RandomState(NamedTuple):
    """Python's, NumPy's, and torch's on the CPU and on one accelerator."""

    python: Any
    numpy: Any
    by_device_type: dict[str, Tensor]

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        """Read it, without waiting for the device."""
        states = {"cpu": torch.get_rng_state()}
        if module := _generator_module(device):
            states[device.type] = module.get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), states)

    def restore(self, device: torch.device) -> None:
        """Set it, on ``device`` too if it was read from one of that type."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.by_device_type["cpu"].cpu())
        if device.type in self.by_device_type and (module := _generator_module(device)):
            module.set_rng_state(self.by_device_type[device.type].cpu(), device)

    def storable(self) -> tuple[Any, ...]:
        """Return the fields in a form that loads with ``weights_only=True``."""
        name, key, *rest = self.numpy
        return self.python, (name, np.asarray(key).tolist(), *rest), self.by_device_type


def _generator_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


class Snapshot:
    """What some containers hold, with the values of their tensors and random generators.

    Args:
        holders: The containers.
        to_host: Keep the values on the CPU, which spares an accelerator's memory but waits for it.
    """

    def __init__(self, holders: Iterable[Holder], *, to_host: bool = False) -> None:
        self._holders, self._to_host = list(holders), to_host
        self._copies: list[Tensor] = []
        self._layout: list[object] = []
        self._contents: list[Any] = []
        self._tensors: list[Tensor] = []
        self._rewinders: list[Callable[[], object]] = []
        self.retake()

    def retake(self) -> None:
        """Take it again, into the same memory and with few launches if the shapes allow."""
        if not self._holders:
            return
        self._contents = [dict(h) if isinstance(h, dict) else list(h) for h in self._holders]
        held = [v for c in self._contents for v in (c.values() if isinstance(c, dict) else c)]
        self._rewinders = list(filter(None, map(_rewinder, held)))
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
        """Undo every change since. It syncs with the device."""
        for holder, content in zip(self._holders, self._contents, strict=True):
            _refill(holder, content)
        for rewind in self._rewinders:
            rewind()
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            values = _values(tensor)
            old = copy.to(values.device)
            if values.shape != old.shape:
                tensor.data = old.clone()
            elif not torch.equal(values, old) and not _is_expanded(values):
                values.copy_(old)


def holders_in(roots: Iterable[object]) -> list[Holder]:
    """Return the attributes of modules, schedulers and the user's objects, and their containers."""
    found: dict[int, Holder] = {}
    waiting = list(roots)
    while waiting:
        value: Any = waiting.pop()
        holder = vars(value) if _has_own_state(value) else value
        if isinstance(holder, dict | list | set | deque | tuple) and id(holder) not in found:
            if not isinstance(holder, tuple):
                found[id(holder)] = holder
            if len(holder) <= _MOST_SEARCHED:  # and not a vocabulary, or a data set
                waiting += holder.values() if isinstance(holder, dict) else holder
    return list(found.values())


def _has_own_state(value: object) -> bool:
    if isinstance(value, nn.Module | LRScheduler | SimpleNamespace):
        return True
    if isinstance(value, dict | list | set | deque | Tensor | type) or not hasattr(
        value, "__dict__"
    ):
        return False
    return _is_users(type(value))


def _is_users(cls: type) -> bool:
    """A library's object may be a Trainer, a connection or a thread, which must be left alone."""
    modules = (sys.modules.get(base.__module__) for base in cls.__mro__[:-1])
    own = ("__main__", "abc", "typing")
    return all(
        m and (m.__name__ in own or not is_installed(getattr(m, "__file__", None) or "<frozen"))
        for m in modules
    )


def is_installed(file: str) -> bool:
    """Say whether a source file is a library's, or Python's own."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(STANDARD_LIBRARY)


def finite_buffers(model: nn.Module) -> Callable[[], list[Tensor]]:
    """Return a function for the buffers whose norm is finite now, unlike that of a mask."""
    holders = (registries(module)[2] for module in model.modules())
    places = [
        (h, name)
        for h in holders
        for name, b in h.items()
        if _has_values(b) and b.is_floating_point() and b.itemsize > 1
    ]
    squares = read_numbers([squared_norm([_values(h[name])], h[name].device) for h, name in places])
    finite = [place for place, square in zip(places, squares, strict=True) if math.isfinite(square)]
    return partial(_current, finite)


def _current(places: list[tuple[dict[str, Any], str]]) -> list[Tensor]:
    return [_values(holder[name]) for holder, name in places if holder.get(name) is not None]


def _refill(holder: Any, content: Any) -> None:
    if isinstance(holder, dict):  # never emptied: another thread may be reading an object's
        for key in holder.keys() - content.keys():
            del holder[key]
        for key, value in content.items():
            if key not in holder or holder[key] is not value:
                holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(content)


def _rewinder(value: object) -> Callable[[], object] | None:
    """Return what sets a random generator back to its present state."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _has_values(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
    is_small = is_plain and (isinstance(value, nn.Parameter) or value.nbytes <= _LARGEST_ATTRIBUTE)
    return is_small and not value.is_inference()


def _values(tensor: Any) -> Tensor:
    """Return this rank's elements, in a tensor whose changes autograd does not count."""
    values: Tensor = (tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor).data
    return values


def _is_expanded(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


@contextmanager
def marked_as_rerun() -> Iterator[None]:
    """Mark what runs in the block as no part of the training, so that nothing records it."""
    token = _IN_RERUN.set(True)
    try:
        yield
    finally:
        _IN_RERUN.reset(token)


def in_rerun() -> bool:
    """Say whether this call is inside `marked_as_rerun`."""
    return _IN_RERUN.get()
