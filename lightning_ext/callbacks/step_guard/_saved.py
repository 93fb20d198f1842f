"""A bad batch as a file that loads with ``weights_only=True``."""

import dataclasses
import io
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ext._migrations import check_version, stamp
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.files import read_file, write_file
from lightning_ext._utils.state import RandomState
from lightning_ext.callbacks._tracing._rerun import MicroBatch
from lightning_ext.callbacks.step_guard._incident import Incident

_MOST_BYTES = 2**26
_TYPE = "__type__"


class _Attributes(dict[Any, Any]):
    """Stands in for a mapping of another class, such as a tokenizer's output."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def save(micro: MicroBatch, incident: Incident, precision: str, stem: str) -> str | None:
    """Write ``<stem>.pt`` and the note ``<stem>.txt``. Return why the batch was not, if so."""
    content = {
        **stamp("batch"),
        "batch_idx": micro.index,
        "rows": incident.rows,
        "message": incident.message,
        "precision": precision,
        "random": micro.random.storable(),
    }
    file = io.BytesIO()
    try:
        write_file(f"{stem}.txt", f"{incident.message}\n".encode(errors="backslashreplace"))
        torch.save(content | {"batch": _plain(micro.batch)}, file)
        if file.tell() > _MOST_BYTES:
            return f"it is larger than {_MOST_BYTES >> 20} MiB"
        write_file(f"{stem}.pt", file.getvalue())
    except (OSError, TypeError) as error:
        return str(error)
    return None


def load(path: object) -> tuple[MicroBatch, str]:
    """Return the batch that `save` wrote, and the precision that it ran in."""
    if (data := read_file(str(path))) is None:
        raise InputError(f"{path} does not exist. Pass an incident's path.")
    try:
        content = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:  # torch raises whatever its unpickler runs into
        raise InputError(f"{path} is damaged, or is not a batch that StepGuard saved.") from error
    check_version("batch", content, str(path))
    batch, random = _rebuilt(content["batch"]), RandomState(*content["random"])
    return MicroBatch(content["batch_idx"], batch, random), content["precision"]


def _plain(value: Any) -> Any:
    """Return dictionaries in place of other classes, with the class's name among the keys."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if isinstance(value, np.ndarray):
        return {_TYPE: "numpy.array", "object": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.generic):
        return _plain(value.item())
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Mapping):
        entries = {_plain(key): _plain(item) for key, item in value.items()}
        return entries if type(value) is dict else entries | {_TYPE: "mapping"}
    names = getattr(value, "_fields", None)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    if names is None:
        raise TypeError(f"a {type(value).__name__} cannot be stored safely")
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return {_TYPE: kind} | {name: _plain(getattr(value, name)) for name in names}


def _rebuilt(value: Any) -> Any:
    """Undo `_plain`. It imports nothing, and calls no constructor that the file names."""
    if type(value) in (list, tuple):
        return type(value)(map(_rebuilt, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _rebuilt(item) for key, item in value.items() if key != _TYPE}
    if _TYPE not in value:
        return fields
    if value[_TYPE] == "mapping":
        return _Attributes(fields)
    if value[_TYPE] == "numpy.array":
        return np.array(fields["object"], fields["dtype"])
    module, _, name = value[_TYPE].rpartition(".")
    cls: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(cls, type) and issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    made = object.__new__(cls) if hasattr(cls, "__dataclass_fields__") else SimpleNamespace()
    for key, item in fields.items():
        object.__setattr__(made, key, item)
    return made
