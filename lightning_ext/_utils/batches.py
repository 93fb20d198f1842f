"""Go through a batch of any form, field by field."""

import copy
import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections import Counter, UserDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (str, int, float)
_DEEPEST = 6  # objects within objects, which may refer to each other


def map_fields(function: Callable[[str, Any], Any], batch: Any, name: str = "batch") -> Any:
    """Return a batch of the same form, from ``function(name, field)`` for each of its fields.

    A field is whatever is no container. A list of strings or numbers is one field.

    Example:
        >>> map_fields(lambda name, field: name, ({"ids": np.zeros(2)}, ["a", "b"]))
        ({'ids': "batch[0]['ids']"}, 'batch[1]')
    """
    if isinstance(batch, Tensor):
        return function(name, batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        named = zip(batch._fields, batch, strict=True)
        return type(batch)(*(map_fields(function, item, f"{name}.{key}") for key, item in named))
    if type(batch) in (list, tuple) and not all(isinstance(v, _PLAIN) for v in batch):
        return type(batch)([map_fields(function, v, f"{name}[{i}]") for i, v in enumerate(batch)])
    if isinstance(batch, dict | UserDict):  # a copy of any other mapping may share its entries
        try:
            mapped = copy.copy(batch)
        except (KeyError, TypeError, RecursionError):  # it takes attributes for keys
            return function(name, batch)
        for key, item in batch.items():
            mapped[key] = map_fields(function, item, f"{name}[{key!r}]")
        return mapped
    if (keys := _attributes(batch)) and name.count(".") < _DEEPEST:
        made = copy.copy(batch)
        for key in keys:
            item = map_fields(function, object.__getattribute__(made, key), f"{name}.{key}")
            object.__setattr__(made, key, item)
        return made
    return function(name, batch)


def _attributes(batch: Any) -> list[str]:
    """Name those of a dataclass, or of any other object that Lightning can move to a device."""
    kind = type(batch)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(batch) if hasattr(batch, field.name)]
    if isinstance(batch, nn.Module) or not (hasattr(kind, "to") or kind is SimpleNamespace):
        return []
    slots = (key for cls in kind.__mro__ for key in vars(cls).get("__slots__", ()))
    return [
        *getattr(batch, "__dict__", ()),
        *(k for k in slots if hasattr(batch, k) and "__" not in k),
    ]


def fields_of(batch: Any) -> dict[str, Any]:
    """Return the fields by their names."""
    found: dict[str, Any] = {}
    map_fields(found.setdefault, batch)
    return found


def copy_of(batch: Any) -> Any:
    """Return a batch that a step can change in place without changing this one."""
    return copy_within(batch, math.inf)[0]


def copy_within(batch: Any, room: float) -> tuple[Any, int]:
    """Return `copy_of` a batch, or ``None`` if it has more bytes than ``room``, and its bytes."""
    if type(batch) in (list, tuple) and set(map(type, batch)) == {Tensor}:  # the usual kind
        plain = [f.nbytes for f in batch if f.layout is torch.strided and not f.requires_grad]
        if len(plain) == len(batch) and sum(plain) <= room:
            return type(batch)(map(Tensor.clone, batch)), sum(plain)
    size = 0

    def own(name: str, field: Any) -> Any:
        nonlocal size
        if not isinstance(field, Tensor):
            size += field.nbytes if isinstance(field, np.ndarray) else 0
            return field.copy() if isinstance(field, np.ndarray | list) else field
        size += field.nbytes if field.layout is torch.strided else 0
        if size > room:
            return field
        return field.detach().clone().requires_grad_() if field.requires_grad else field.clone()

    made = map_fields(own, batch)
    return made if size <= room else None, size


def count_rows(batch: Any) -> int | None:
    """Return the length that most fields share, if there is one."""
    fields = fields_of(batch)
    arrays = ((name, f) for name, f in fields.items() if getattr(f, "ndim", 0) > 1)
    # In a list with a tensor for each row, as for images of several sizes, no field has the rows.
    alike = Counter((re.sub(r"\[\d+\]$", "", name), f.ndim, f.dtype) for name, f in arrays)
    if any(count > 3 and name != "batch" for (name, *_), count in alike.items()):
        return None
    lengths = [n for n in map(_length, fields.values()) if n is not None]
    return next((n for n in lengths if 2 * lengths.count(n) > len(lengths)), None)


def may_hold_indices(batch: Any) -> bool:
    """Say whether a field is of integers, which may be positions that only fit the whole batch."""
    return any(map(_is_integer, fields_of(batch).values()))


def _is_integer(field: Any) -> bool:
    if isinstance(field, Tensor):
        return field.dtype in (torch.int16, torch.int32, torch.int64)
    return isinstance(field, np.ndarray) and field.dtype.kind == "i"


def take_rows(batch: Any, rows: list[int]) -> Any:
    """Return a batch of some of the rows. A field of another length stays as it is.

    So do the integers beside such a field, if the size stays: they may be offsets into it.
    """
    count = count_rows(batch)
    arrays = (f for f in fields_of(batch).values() if isinstance(f, Tensor | np.ndarray))
    has_offsets = len(rows) == count and any(_length(f) not in (count, None) for f in arrays)

    def take(name: str, field: Any) -> Any:
        if _length(field) != count or (has_offsets and _is_integer(field) and field.ndim == 1):
            return field
        return type(field)(field[i] for i in rows) if type(field) in (list, tuple) else field[rows]

    return map_fields(take, batch)


def _length(field: Any) -> int | None:
    is_array = isinstance(field, Tensor | np.ndarray) and field.ndim > 0
    return len(field) if is_array or type(field) in (list, tuple) else None


class KnowsSources(ABC):
    """A training loader that can tell where a batch's rows came from."""

    @abstractmethod
    def source_of(self, batch_idx: int, rows: list[int]) -> str | None:
        """Name rows of one of the running epoch's batches, as in ``train.csv, line 4``."""


class SourceRow(NamedTuple):
    """An example as its source has it.

    Attributes:
        place: Among the source's examples, from 0. Those that were left out count too.
        where: As a person would look it up, such as ``line 4``.
        input: A text, a pair of texts, a list of words, or an array.
        start: If that is a piece of a longer sequence, the number of its first word or step there.
    """

    place: int
    where: str
    input: Any
    start: int = 0

    @property
    def text(self) -> str:
        """The input in words."""
        if isinstance(self.input, np.ndarray):
            return f"{len(self.input):,} steps"
        if isinstance(self.input, str):
            return self.input
        return (" | " if isinstance(self.input, tuple) else " ").join(self.input)


class KnowsRows(ABC):
    """A DataModule that can tell which examples the rows of its loaders are."""

    @abstractmethod
    def _source_row(self, loader: Any, index: int) -> SourceRow | None:
        """Return the example at an index of a loader's dataset, if the loader is its own."""

    def _pictures(
        self, loader: Any, mistakes: Sequence[tuple[int, Mapping[str, Any]]]
    ) -> dict[str, Callable[[], Any]]:
        """Return ways to draw a loader's examples, and the mistakes at some of its indices."""
        return {}
