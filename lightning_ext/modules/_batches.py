"""How a batch is read: the standard forms, and batches that lack their targets."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_ext._core import InputError, leaves_of
from lightning_ext.encoders import as_lengths


def is_standard(batch: Any) -> bool:
    """Say whether a batch is ``(inputs, targets)`` or ``(inputs, targets, mask)``."""
    return isinstance(batch, tuple | list) and len(batch) in (2, 3) and isinstance(batch[1], Tensor)


def lacks_targets(batch: Any) -> bool:
    """Say whether a batch would be standard, but has a placeholder for its targets."""
    return isinstance(batch, tuple | list) and len(batch) in (2, 3) and batch[1] is _ABSENT


def check_standard(batch: Any) -> None:
    """Refuse a batch of another form."""
    if not is_standard(batch):
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise InputError(
            f"The batch is a {type(batch).__name__}{size}, but must be (inputs, targets) or "
            "(inputs, targets, mask). For another form, override forward_batch."
        )


def padded_sequences(batch: Any) -> tuple[Tensor, Tensor] | None:
    """Return ``(inputs, lengths)`` if the batch starts with them."""
    match batch:
        case [[Tensor() as inputs, Tensor() | np.ndarray() | [Integral(), *_] as lengths], *_]:
            return inputs, as_lengths(lengths)
    return None


def call_forward(module: nn.Module, inputs: Any) -> Any:
    """Call a module with inputs, which are unpacked if they are a tuple or a list."""
    return module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)


def inputs_of(batch: Any, forward: Callable[..., Any]) -> Any:
    """Return a batch's first part, or all of it if ``forward`` cannot do with less."""
    if not isinstance(batch, tuple | list):
        return batch
    return batch if not _fits(forward, batch[0]) and _fits(forward, batch) else batch[0]


def _fits(forward: Callable[..., Any], inputs: Any) -> bool:
    try:
        inspect.signature(forward).bind(*inputs if isinstance(inputs, tuple | list) else [inputs])
    except TypeError:
        return False
    return True


class UnlabelledBatches:
    """Gets the output from a subclass's ``forward_batch``, also if the batch has no targets.

    That method looks its targets up, and may convert them or derive a mask. So if it fails on the
    batch as it is, it gets one in which whatever is missing is a placeholder.
    """

    def __init__(self) -> None:
        self._placeholders = 0  # remembered, so that a run does not call forward twice a batch

    def output(self, module: Any, batch: Any, *, first: bool) -> Any:
        """Return the output for a batch, which is the ``first`` of its loader or a later one."""
        errors = {}
        # None, one for the targets, and another for a mask.
        for count in dict.fromkeys([0 if first else self._placeholders, 0, 1, 2]):
            try:
                output = module.forward_batch(_with_placeholders(batch, count, module.forward))[0]
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                errors[count] = error
                continue
            # A placeholder reaches the output if what is missing is an input.
            if not count or not any(leaf is _ABSENT for leaf in leaves_of(output)):
                self._placeholders = count
                return output
        raise errors[0]


def _with_placeholders(batch: Any, count: int, forward: Callable[..., Any]) -> Any:
    if not count:
        return copy.copy(batch) if isinstance(batch, MutableMapping) else batch  # it may be popped
    if isinstance(batch, Mapping):
        return _Forgiving(batch)
    return inputs_of(batch, forward), *[_ABSENT] * count


class _Absent:
    """Stands for a missing target. Any attribute, call, operator or torch function returns it."""

    def _itself(self, *args: Any, **kwargs: Any) -> "_Absent":
        return self

    __call__ = __getitem__ = __neg__ = __invert__ = __and__ = __or__ = __rand__ = __ror__ = _itself
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _itself
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _itself  # type: ignore[assignment]
    __iter__ = None  # or __getitem__ would make it endless

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        raise TypeError("A value that the batch lacks decides what forward_batch does.")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> "_Absent":
        return _ABSENT


_ABSENT = _Absent()


class _Forgiving(dict[Any, Any]):
    def __missing__(self, key: Any) -> _Absent:
        return _ABSENT

    def __getattr__(self, name: str) -> Any:  # as a Hugging Face batch allows
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def pop(self, key: Any, default: Any = _ABSENT) -> Any:
        return super().pop(key, default)
