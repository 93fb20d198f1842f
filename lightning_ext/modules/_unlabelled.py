"""Get the output from a subclass's ``forward_batch``, also for a batch that has no targets.

That method looks its targets up, and may convert them or derive a mask. So if it fails on the batch
as it is, it gets one in which whatever is missing is a placeholder.
"""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_ext._compat.torch import leaves_of


class UnlabelledBatches:
    """Remembers the form that worked, so that a run does not call ``forward`` twice a batch."""

    def __init__(self) -> None:
        self._form = 0

    def output(self, module: Any, batch: Any, inputs: Any, *, first: bool) -> Any:
        """Return the output for a batch with these inputs, which may be its loader's ``first``."""
        forms, errors = list(_forms(batch, inputs)), {}
        for form in dict.fromkeys([0 if first else self._form % len(forms), *range(len(forms))]):
            try:
                output = module.forward_batch(forms[form])[0]
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                errors[form] = error
                continue
            # A placeholder reaches the output if what is missing is an input.
            if not form or not any(leaf is ABSENT for leaf in leaves_of(output)):
                self._form = form
                if first and not form:
                    _warn_of_lost_rows(batch, output)
                return output
        raise errors[0]


def has_placeholders(batch: Any) -> bool:
    """Say whether a batch would be of a standard form, but has placeholders for its targets."""
    is_pair = isinstance(batch, (tuple, list)) and len(batch) in (2, 3) and batch[1] is ABSENT
    return is_pair or isinstance(batch, _Forgiving)


def _forms(batch: Any, inputs: Any) -> Iterator[Any]:
    yield copy.copy(batch) if isinstance(batch, MutableMapping) else batch  # it may be popped
    if isinstance(batch, Mapping):
        yield _Forgiving(batch)
        return
    for missing in ([ABSENT], [ABSENT, ABSENT]):  # targets, and a mask
        yield inputs, *missing
        if isinstance(batch, (tuple, list)):
            yield *batch, *missing


def _warn_of_lost_rows(batch: Any, output: Any) -> None:
    if not isinstance(batch, Tensor) or not isinstance(output, Tensor):
        return
    if output.shape[:1] != batch.shape[:1] or len(batch) == 2 > output.ndim:
        rank_zero_warn(
            f"forward_batch gave shape {tuple(output.shape)} for a tensor of {len(batch)} rows. If "
            "it takes batch[0] for the inputs, predict on TensorDataset(inputs)."
        )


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
        return ABSENT


ABSENT = _Absent()


class _Forgiving(dict[Any, Any]):
    def __missing__(self, key: Any) -> _Absent:
        return ABSENT

    def __getattr__(self, name: str) -> Any:  # as a Hugging Face batch allows
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def pop(self, key: Any, default: Any = ABSENT) -> Any:
        return super().pop(key, default)
