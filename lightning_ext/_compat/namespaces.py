"""``pytorch_lightning`` has a copy of each of Lightning's classes, and accepts only its own."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch as lightning
from lightning_utilities.core import rank_zero

T = TypeVar("T")

_STANDALONE_PACKAGES = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Undo what importing those packages does to warnings, and to where Lightning's messages go."""
    log, format_warning = rank_zero.log, warnings.formatwarning
    try:
        with warnings.catch_warnings():
            yield
    finally:
        rank_zero.log, warnings.formatwarning = log, format_warning


def in_both_namespaces(*classes: type) -> tuple[Any, ...]:
    """Return the classes, then their copies if ``pytorch_lightning`` can be imported."""
    return *classes, *filter(None, map(_standalone, classes))


@cache
def _standalone(cls: type) -> Any:
    _, part, path = cls.__module__.split(".", 2)
    with suppress(Exception), _undisturbed():  # an old release can fail in any way
        return getattr(import_module(f"{_STANDALONE_PACKAGES[part]}.{path}"), cls.__name__)


def register_in_both_namespaces(ours: type, base: type) -> None:
    """Let a class count as a subclass of its abstract base in either namespace."""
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
    """Return a class, or its copy if the module is of ``pytorch_lightning``."""
    own: type[T] = in_both_namespaces(cls)[
        0 if isinstance(module, lightning.LightningModule) else -1
    ]
    return own
