"""Save and put back what a step changes: the random generators, containers and their tensors."""

import math
import operator
import random
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ext._compat.torch import copy_all, registries
from lightning_ext._utils.devices import read_numbers, squared_norm

Holder = MutableMapping[Any, Any] | list[Any] | set[Any] | deque[Any]

STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
LARGEST_BUFFER = 2**28  # bytes. A larger one is data, which no step changes.
GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)

_IN_RERUN = ContextVar("in_rerun", default=False)


class RandomState(NamedTuple):
    """Python's, NumPy's, and torch's on the CPU and on one accelerator."""

    python: Any
    numpy: Any
    by_device_type: dict[str, Tensor]

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        """Read it, without waiting for the device."""
        return cls(random.getstate(), np.random.get_state(), cls.of_torch(device).by_device_type)

    @classmethod
    def of_torch(cls, device: torch.device) -> "RandomState":
        """Read torch's alone, which takes a fiftieth of the time."""
        states = {"cpu": torch.get_rng_state()}
        if device.type != "cpu" and (module := _generator_module(device)):
            states[device.type] = module.get_rng_state(device)
        return cls(None, None, states)

    def has_moved_outside_torch(self) -> bool:
        """Say whether Python's or NumPy's generator has been drawn from since."""
        _, key, *rest = np.random.get_state()
        is_same = np.array_equal(key, self.numpy[1]) and tuple(rest) == tuple(self.numpy[2:])
        return not is_same or random.getstate() != self.python

    def restore(self, device: torch.device) -> None:
        """Set it, on ``device`` too if it was read from one of that type."""
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.by_device_type["cpu"].cpu())
        if device.type in self.by_device_type and (module := _generator_module(device)):
            module.set_rng_state(self.by_device_type[device.type].cpu(), device)

    def storable(self) -> tuple[Any, ...]:
        """Return the fields in a form that loads with ``weights_only=True``."""
        name, key, *rest = self.numpy or np.random.get_state()
        return (
            self.python or random.getstate(),
            (name, np.asarray(key).tolist(), *rest),
            self.by_device_type,
        )


def _generator_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


class Snapshot:
    """What some containers hold, and the values of tensors, arrays and random generators.

    Args:
        holders: The containers.
        values: Those whose values to keep. By default, all that the containers hold.
        to_host: Keep the values on the CPU, which spares an accelerator's memory but waits for it.
    """

    def __init__(
        self,
        holders: Iterable[Holder],
        values: Iterable[object] | None = None,
        *,
        to_host: bool = False,
    ) -> None:
        self._holders, self._to_host = list(holders), to_host
        self._copies: list[Tensor] = []
        self._layout: list[object] = []
        self._contents: list[Any] = []
        self._tensors: list[Tensor] = []
        self._rewinders: list[Callable[[], object]] = []
        self.retake(values)

    def retake(self, values: Iterable[object] | None = None) -> None:
        """Take it again, into the same memory and with few launches if the shapes allow."""
        if not self._holders and not values and not self._tensors and not self._rewinders:
            return
        self._contents = [
            dict(h.items()) if hasattr(h, "items") else list(h) for h in self._holders
        ]
        inside = (v for c in self._contents for v in (c.values() if isinstance(c, dict) else c))
        held = {id(v): v for v in (inside if values is None else values) if v is not None}.values()
        if not held and not self._tensors and not self._rewinders:
            return
        self._rewinders = [_rewinder(v) for v in held if isinstance(v, (np.ndarray, *GENERATORS))]
        self._tensors = list(filter(has_values if values is not None else _is_state, held))
        local = list(map(local_values, self._tensors))
        layout: list[object] = [(v.device, v.dtype, v.shape) for v in local]
        if layout != self._layout:
            self._layout = layout
            self._copies = [v.to("cpu" if self._to_host else v.device, copy=True) for v in local]
            return
        alike = defaultdict(list)
        for copy, value in zip(self._copies, local, strict=True):
            alike[value.device, value.dtype].append((copy, value))
        for pairs in alike.values():
            copy_all(*zip(*pairs, strict=True))

    def restore(self) -> None:
        """Undo every change since. It needs no memory on a device, unless a shape has changed."""
        for holder, content in zip(self._holders, self._contents, strict=True):
            refill(holder, content)
        for rewind in self._rewinders:
            rewind()
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            values = local_values(tensor)
            if values.shape != copy.shape:
                tensor.data = copy.to(values.device, copy=True)
            # The host's memory may be a file that is mapped for reading alone.
            elif not _is_expanded(values) and not (values.is_cpu and _same_bits(values, copy)):
                values.copy_(copy)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(first.itemsize)
    if integer and first.is_floating_point() and first.dtype == second.dtype:
        return torch.equal(first.view(integer), second.view(integer))
    return torch.equal(first, second)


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
        if has_values(b) and b.is_floating_point() and b.itemsize > 1 and b.nbytes <= LARGEST_BUFFER
    ]
    squares = read_numbers(
        [squared_norm([local_values(h[name])], h[name].device) for h, name in places]
    )
    finite = [place for place, square in zip(places, squares, strict=True) if math.isfinite(square)]
    return partial(_current, finite)


def _current(places: list[tuple[dict[str, Any], str]]) -> list[Tensor]:
    return [local_values(holder[name]) for holder, name in places if holder.get(name) is not None]


def refill(holder: Any, content: Any) -> None:
    """Give a container the content that it had."""
    if isinstance(holder, MutableMapping):  # never emptied: another thread may be reading it
        for key in holder.keys() - content.keys():
            del holder[key]
        for key, value in content.items():
            if key not in holder or holder[key] is not value:
                holder[key] = value
        if isinstance(holder, dict) and any(map(operator.is_not, holder, content)):
            for key in content:  # a cache may go by the order
                holder[key] = holder.pop(key)
    elif len(holder) != len(content) or any(map(operator.is_not, holder, content)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(content)


def _rewinder(value: Any) -> Callable[[], object]:
    """Return what sets an array or a random generator back to its present state."""
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else tuple
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random):
        has_state = not isinstance(value, random.SystemRandom)
        return partial(value.setstate, value.getstate()) if has_state else tuple
    return partial(value.set_state, value.get_state())


def has_values(value: object) -> TypeGuard[Tensor]:
    """Say whether it is a dense tensor that can be written to."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
    return is_plain and not value.is_inference()


def _is_state(value: object) -> TypeGuard[Tensor]:
    return has_values(value) and (isinstance(value, nn.Parameter) or value.nbytes <= LARGEST_BUFFER)


def local_values(tensor: Any) -> Tensor:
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
