"""Name the arguments of a constructor call, so that a checkpoint can repeat it."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def constructor_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of ``__init__``, without ``self``."""
    return dict(list(inspect.signature(cls.__init__).parameters.items())[1:])  # type: ignore[misc]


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
