"""Turn the constructor arguments that a checkpoint describes into objects again."""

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

from lightning_ext._core import FACTORIES, InputError, construct, constructor_parameters
from lightning_ext.losses import MaskedLossBase

# What a stored class must be, by the name of its argument. Another name takes any of them.
_EXPECTED: dict[str, Callable[[type], bool]] = {
    "encoder": lambda cls: issubclass(cls, nn.Module) and hasattr(cls, "build"),
    "loss": lambda cls: issubclass(cls, MaskedLossBase),
    "optimizer": lambda cls: issubclass(cls, Optimizer),
    "lr_scheduler": lambda cls: issubclass(cls, LRScheduler),
    "metrics": lambda cls: issubclass(cls, Metric | MetricCollection),
}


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
    if cls is np.ndarray:
        values = arguments["values"]
        return np.array(
            values.cpu().numpy() if isinstance(values, Tensor) else values, arguments["dtype"]
        )
    return partial(cls, **arguments) if issubclass(cls, FACTORIES) else construct(cls, arguments)


def _rebuild(name: str, value: Any, make: Callable[[type, dict[str, Any]], object]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_rebuild(name, item, make) for item in value)
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: _rebuild(name, item, make) for key, item in value.items()}

    cls = find_class(value["class_path"])
    tests = [_EXPECTED[name]] if name in _EXPECTED else _EXPECTED.values()
    if cls is not np.ndarray and not any(accepts(cls) for accepts in tests):
        raise InputError(
            f"The checkpoint gives {value['class_path']} for the argument {name}, but that class "
            "is not of a type that may be loaded there."
        )
    arguments = value.get("init_args", {}) | value.get("dict_kwargs", {})
    return make(cls, {key: _rebuild(key, item, make) for key, item in arguments.items()})
