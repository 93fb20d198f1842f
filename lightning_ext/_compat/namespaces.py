"""``pytorch_lightning`` has a twin of each of Lightning's classes, and accepts only its own."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch as lightning
from lightning_utilities.core import rank_zero

from lightning_ext._utils.errors import InputError

T = TypeVar("T")

_TWIN_PACKAGES = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}
_REFUSED = lightning.LightningModule, lightning.LightningDataModule


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Undo what importing the twins does to warnings, and to where Lightning's messages go."""
    log, format_warning = rank_zero.log, warnings.formatwarning
    try:
        with warnings.catch_warnings():
            yield
    finally:
        rank_zero.log, warnings.formatwarning = log, format_warning


def in_both_namespaces(*classes: type) -> tuple[Any, ...]:
    """Return the classes, then their twins if ``pytorch_lightning`` can be imported."""
    return *classes, *filter(None, map(_twin, classes))


@cache
def _twin(cls: type) -> Any:
    _, part, path = cls.__module__.split(".", 2)
    with suppress(Exception), _undisturbed():  # an old release can fail in any way
        return getattr(import_module(f"{_TWIN_PACKAGES[part]}.{path}"), cls.__name__)


def register_in_both_namespaces(ours: type, base: type) -> None:
    """Let a class count as a subclass of the twin of its abstract base."""
    for cls in in_both_namespaces(base):
        cls.register(ours)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*in_both_namespaces(lightning.Callback)):
        """A callback that the Trainers and the CLIs of both namespaces accept."""


class LambdaCallback(lightning.callbacks.LambdaCallback, Callback):
    """Lightning's, for the Trainer of either namespace."""


def in_namespace_of(module: object, cls: type[T]) -> type[T]:
    """Return a class, or its twin if the module is a twin's LightningModule."""
    own: type[T] = in_both_namespaces(cls)[
        0 if isinstance(module, lightning.LightningModule) else -1
    ]
    return own


def explain_in_twin_trainer() -> None:
    """Have the twin Trainer say why it refuses our modules and DataModules, and what to do.

    It refuses them before it calls any hook of theirs. Calls that it accepts are left as they are.
    """
    with suppress(Exception):
        trainer = import_module("pytorch_lightning.trainer.trainer")
        for owner, name in (
            (trainer, "_maybe_unwrap_optimized"),
            (trainer._DataConnector, "attach_data"),
        ):
            if not hasattr(function := getattr(owner, name), "__wrapped__"):
                setattr(owner, name, _refusing_ours(function))


def _refusing_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        for given in (*args, *kwargs.values()):
            is_ours = any(c.__module__.startswith("lightning_ext.") for c in type(given).__mro__)
            if is_ours and isinstance(given, _REFUSED):
                raise InputError(
                    f"{type(given).__name__} is built on lightning.pytorch, but this Trainer is "
                    "pytorch_lightning's, which takes only its own modules and DataModules. Import "
                    "Trainer from lightning.pytorch instead."
                )
        return function(*args, **kwargs)

    return refusing
