"""Record the call that made an object, as data that ``weights_only=True`` loads.

An object is described as LightningCLI writes it: ``{"class_path": ..., "init_args": ...}``.
"""

import inspect
import os
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

T = TypeVar("T")

FACTORIES = (Optimizer, LRScheduler)
"""Classes that are stored without their first argument, and come back as a ``partial``."""


class NotStorableError(Exception):
    """A value has no form that safe loading accepts."""


class RecordsArguments:
    """Notes the arguments of the outermost constructor, whatever that makes of them.

    `NotStorableError` itself stands in for an argument that has no stored form.
    """

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        if not torch.compiler.is_compiling():
            made._record_arguments(name_arguments(cls, args, kwargs))
        return made

    def _record_arguments(self, arguments: dict[str, Any]) -> None:
        """Keep those that can be stored. Any other may be large, or may not survive a copy."""
        kept = {name: _kept(type(self), name, value) for name, value in arguments.items()}
        vars(self)["_arguments"] = kept  # a module cannot take attributes before __init__

    def _current_arguments(self) -> dict[str, Any]:
        """Return the arguments that make an object with this one's settings."""
        return self._arguments


def _kept(cls: type, name: str, value: object) -> object:
    if isinstance(value, Tensor):  # describing it would wait for its device
        return value if value.is_leaf else value.detach()
    try:
        describe_argument(cls, name, value)
    except NotStorableError:
        return NotStorableError
    return value


def overrides(instance: object, base: type, *names: str) -> bool:
    """Say whether the instance's class replaces any of these methods of ``base``."""
    return any(getattr(type(instance), name) is not getattr(base, name) for name in names)


def constructor_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of ``__init__``, without ``self``."""
    return _parameters(cls.__init__)  # type: ignore[misc]


@lru_cache(maxsize=256)  # some people create their loss in every step
def _parameters(method: Any) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(method).parameters.items())[1:])


def default_of(cls: type, name: str) -> Any:
    """Return the default of a constructor's argument, or ``None`` if it has none."""
    return name_arguments(cls, (), {}).get(name)


def name_arguments(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the call ``cls(*args, **kwargs)`` by names alone, with the defaults filled in.

    What goes to a parameter such as ``*sizes`` is a tuple under that name.
    """
    named = {}
    for index, (name, parameter) in enumerate(constructor_parameters(cls).items()):
        if index < len(args) and parameter.kind is parameter.VAR_POSITIONAL:
            named[name], args = args[index:], ()
        elif index < len(args):
            named[name] = args[index]
        elif parameter.default is not parameter.empty:
            named[name] = parameter.default
    return named | kwargs


def construct(cls: type[T], arguments: Mapping[str, Any]) -> T:
    """Make the call that `name_arguments` describes."""
    keywords, parameters = dict(arguments), constructor_parameters(cls)
    for index, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind is parameter.VAR_POSITIONAL and name in keywords:
            leading = [keywords.pop(earlier) for earlier in list(parameters)[:index]]
            return cls(*leading, *keywords.pop(name), **keywords)
    return cls(**keywords)


def class_path(cls: type) -> str:
    """Return a class's shortest import path, which outlives a move between private files."""
    parts = cls.__module__.split(".")
    for end in range(1, len(parts)):
        package = ".".join(parts[:end])
        if getattr(import_module(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def describe_argument(cls: type, name: str, value: object) -> Any:
    """Describe an argument of ``cls``. An array becomes a list if its annotation allows one.

    LightningCLI checks stored arguments against the annotations, and YAML can hold a list.
    """
    if isinstance(value, range):
        value = list(value)
    if hasattr(value, "__array__") and hasattr(value, "tolist"):  # a pandas Series too
        signatures = map(constructor_parameters, cls.__mro__)  # it may pass through **kwargs
        annotation = next((str(s[name].annotation) for s in signatures if name in s), "")
        takes_list = re.search(r"\b(Sequence|[Ll]ist|[Tt]uple)\b", annotation)
        if takes_list and (not isinstance(value, Tensor) or "Tensor" in annotation):
            value = value.tolist()
    return describe(value)


def describe(value: object) -> Any:
    """Return ``value`` as plain data, or raise `NotStorableError`."""
    match value:
        case np.generic() if not isinstance(plain := value.item(), np.generic):
            return describe(plain)
        case _ if value is None or type(value) in (bool, int, float, str):
            return value
        case os.PathLike():
            return os.fspath(value)
        case torch.nn.Parameter():
            return torch.nn.Parameter(describe(value.data), value.requires_grad)
        case Tensor():
            return value.detach().to("cpu", copy=True)
        case np.ndarray() if type(value) is np.ndarray:
            return _describe_array(value)
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(map(describe, value))
        case Mapping():
            return {describe(key): describe(item) for key, item in value.items()}
        case RecordsArguments():
            return _describe_call(type(value), value._current_arguments())
        case partial(func=type() as cls, args=()) if issubclass(cls, FACTORIES):
            return _describe_call(cls, value.keywords)
        case type() if issubclass(value, FACTORIES):
            return _describe_call(value, {})
    raise NotStorableError


def _describe_call(cls: type, arguments: Mapping[str, object]) -> dict[str, Any]:
    if "<locals>" in cls.__qualname__:
        raise NotStorableError
    described = {name: describe_argument(cls, name, value) for name, value in arguments.items()}
    return {"class_path": class_path(cls), "init_args": described}


def _describe_array(array: np.ndarray[Any, Any]) -> dict[str, Any]:
    try:
        values = torch.from_numpy(array.copy())
    except (TypeError, ValueError):  # strings, or another type that torch lacks
        values = describe(array.tolist())
    arguments = {"values": values, "dtype": array.dtype.str}
    return {"class_path": class_path(np.ndarray), "init_args": arguments}
