"""Constructor arguments as data that safe loading accepts, and back.

An object is stored as LightningCLI writes it: ``{"class_path": ..., "init_args": ...}``.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from lightning_ext._core import InputError, construct, constructor_parameters
from lightning_ext.encoders import Encoder
from lightning_ext.losses import MaskedLossBase

_FACTORIES = (Optimizer, LRScheduler)  # stored without their first argument

# What a stored class must be, by the name of its argument. Another name takes any of them.
_EXPECTED: dict[str, Callable[[type], bool]] = {
    "encoder": lambda cls: issubclass(cls, nn.Module) and hasattr(cls, "build"),
    "loss": lambda cls: issubclass(cls, MaskedLossBase),
    "optimizer": lambda cls: issubclass(cls, Optimizer),
    "lr_scheduler": lambda cls: issubclass(cls, LRScheduler),
    "metrics": lambda cls: issubclass(cls, Metric | MetricCollection),
}


class NotStorableError(Exception):
    """A value has no form that safe loading accepts."""


def class_path(cls: type) -> str:
    """Return a class's shortest import path, which outlives a move between private files."""
    parts = cls.__module__.split(".")
    for end in range(1, len(parts)):
        package = ".".join(parts[:end])
        if getattr(import_module(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(path: str) -> type:
    """Import the class that a checkpoint names."""
    module, _, name = str(path).rpartition(".")
    try:
        # Importing a package's __main__ would run its program.
        found = None if module.endswith(".__main__") else getattr(import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint needs the class {path}, which cannot be imported ({error}). "
            "Put it in a module that Python can find."
        ) from error
    if not isinstance(found, type):
        raise InputError(f"The checkpoint names {path} as a class, but it is not one.")
    return found


def describe(value: object) -> Any:
    """Return ``value`` as plain data, or raise `NotStorableError`."""
    match value:
        case np.generic():
            return describe(value.item())
        case _ if value is None or type(value) in (bool, int, float, str):
            return value
        case os.PathLike():
            return os.fspath(value)
        case Tensor():
            return value.detach().to("cpu", copy=True)
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(map(describe, value))
        case Mapping():
            return {describe(key): describe(item) for key, item in value.items()}
        case Encoder():
            return _describe_call(type(value), value._arguments)
        case MaskedLossBase():
            return _describe_call(type(value), _loss_arguments(value))
        case partial(func=type() as cls, args=()) if issubclass(cls, _FACTORIES):
            return _describe_call(cls, value.keywords)
        case type() if issubclass(value, _FACTORIES):
            return _describe_call(value, {})
    raise NotStorableError


def _describe_call(cls: type, arguments: Mapping[str, object]) -> dict[str, Any]:
    if "<locals>" in cls.__qualname__:
        raise NotStorableError
    return {"class_path": class_path(cls), "init_args": describe(arguments)}


def _loss_arguments(loss: MaskedLossBase) -> dict[str, object]:
    names = constructor_parameters(type(loss))
    if not all(hasattr(loss, name) for name in names):
        raise NotStorableError
    values = {name: getattr(loss, name) for name in names}
    return {name: v.tolist() if isinstance(v, Tensor) else v for name, v in values.items()}


def can_rebuild(name: str, value: object) -> bool:
    """Say whether LightningCLI's text for a value names classes, all of which loading accepts.

    Any other text, such as an enum's name, would come back as the wrong type.
    """
    classes = []
    try:
        _rebuild(name, value, make=lambda cls, arguments: classes.append(cls))
    except InputError:
        return False
    return bool(classes)


def rebuild_arguments(cls: type, described: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the described arguments of ``cls`` into objects again."""
    arguments = {name: _rebuild(name, value, _make) for name, value in described.items()}
    for name, parameter in constructor_parameters(cls).items():
        if parameter.annotation in (Path, Path | None, "Path") and arguments.get(name):
            arguments[name] = Path(arguments[name])
    return arguments


def _make(cls: type, arguments: dict[str, Any]) -> object:
    return partial(cls, **arguments) if issubclass(cls, _FACTORIES) else construct(cls, arguments)


def _rebuild(name: str, value: Any, make: Callable[[type, dict[str, Any]], object]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_rebuild(name, item, make) for item in value)
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: _rebuild(name, item, make) for key, item in value.items()}

    cls = find_class(value["class_path"])
    tests = [_EXPECTED[name]] if name in _EXPECTED else _EXPECTED.values()
    if not any(accepts(cls) for accepts in tests):
        raise InputError(
            f"The checkpoint gives {value['class_path']} for the argument {name}, but that class "
            "is not of a type that may be loaded there."
        )
    arguments = value.get("init_args", {}) | value.get("dict_kwargs", {})
    return make(cls, {key: _rebuild(key, item, make) for key, item in arguments.items()})
