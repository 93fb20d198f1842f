"""Errors that a user can mend, and the checks that every layer shares."""

from collections.abc import Collection
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A bad argument, file or checkpoint. The command line prints it without a traceback."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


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


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    """Refuse an argument that is not a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name} is {value!r}, but must be a whole number, at least {minimum}.")


def check_fraction(name: str, value: float) -> None:
    """Refuse an argument outside ``[0, 1)``."""
    if not 0 <= value < 1:
        raise InputError(f"{name} is {value!r}, but must be at least 0 and less than 1.")


def check_format_version(what: str, found: object, supported: int) -> None:
    """Refuse something stored by a release that is newer than this one."""
    if not isinstance(found, int):
        raise InputError(f"{what} has no format version, so lightning-ext did not write it.")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, but this lightning-ext reads up to {supported}. "
            "Upgrade lightning-ext to open it."
        )
