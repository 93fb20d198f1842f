"""Errors that a user can fix, and the checks that every layer shares."""

from collections.abc import Collection
from importlib import import_module
from importlib.metadata import version
from numbers import Integral
from types import ModuleType


class InputError(ValueError):
    """A bad argument, batch, file or checkpoint. The message says what to do about it.

    The command line prints it without a traceback, also when your own subclass raises it.

    Example:
        >>> from lightning_ext.losses import MaskedHuberLoss
        >>> try:
        ...     MaskedHuberLoss(delta=0)
        ... except InputError as error:
        ...     print(error)
        delta is 0, but must be greater than 0.
    """


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


class UntestedVersionError(RuntimeError):
    """The installed Lightning or torch lacks a private name that this package reads."""


def untested_version(package: str, missing: str, tested: str) -> UntestedVersionError:
    """Return the error for a private name that the installed ``package`` lacks."""
    return UntestedVersionError(
        f"{package} {version(package)} lacks a private name that lightning-ext needs ({missing}). "
        f"It was tested with {package} {tested}: install one of those, or upgrade lightning-ext."
    )


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}. Install it with: pip install 'lightning-ext[{extra}]'"
        ) from error


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse an argument that is not one of ``choices``."""
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
        raise InputError(f"{name} is {value!r}, but must be one of {listed}.")


def check_count(name: str, value: object, *, minimum: int = 1) -> int:
    """Return a whole number of at least ``minimum``, NumPy's too, as an ``int``, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}, but must be a whole number, at least {minimum}.")
    return int(value)


def check_fraction(name: str, value: float) -> None:
    """Refuse an argument outside ``[0, 1)``."""
    if not 0 <= value < 1:
        raise InputError(f"{name} is {value!r}, but must be at least 0 and less than 1.")
