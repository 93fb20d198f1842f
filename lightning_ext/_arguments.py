"""Name the arguments of a constructor call, so that a checkpoint can repeat it."""

import inspect
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def name_arguments(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the call ``cls(*args, **kwargs)`` as keywords alone, with the defaults filled in.

    What a constructor takes as ``*args`` gets its names from the base class.
    """
    signatures = [
        list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for base in cls.__mro__
        if "__init__" in vars(base)
    ]
    names = []
    for parameters in signatures:
        names += [p.name for p in parameters if p.kind in _POSITIONAL]
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            break
    defaults = {p.name: p.default for p in signatures[0] if p.default is not p.empty}
    return defaults | dict(zip(names, args, strict=False)) | kwargs
