"""Tell the user's code from libraries, and find the user's line on the stack."""

import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from lightning_ext._core import STANDARD_LIBRARY, is_installed

_FRAMEWORKS = frozenset({"torch", "lightning", "pytorch_lightning", "lightning_utilities"})
_WATCHERS = ("lightning_ext._diagnosis", "lightning_ext._lightning", "lightning_ext.callbacks")
_PACKAGE_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


@dataclass(frozen=True)
class Site:
    """Where an operation ran. ``module`` is ``""`` for the LightningModule's own code."""

    operation: str
    module: str
    file: str | None = None
    line: int | None = None

    @property
    def is_ours(self) -> bool:
        """Whether the line is in this package, for want of one of the user's."""
        return self.file is not None and self.file.startswith(_PACKAGE_FOLDER)


def place(site: Site) -> str:
    """Say in which module an operation ran."""
    if site.module:
        return f"in `{site.module}`"
    if site.is_ours:
        return "in the loss" if f"{os.sep}losses{os.sep}" in str(site.file) else "in lightning_ext"
    return "in the model's own code"


def quoted_line(site: Site | None) -> list[str]:
    """Return the lines of a message that show the user's code, as a traceback would."""
    if site is None or not site.file or not site.line or site.is_ours:
        return []
    source = linecache.getline(site.file, site.line).strip()
    return [f'    File "{site.file}", line {site.line}', *[f"      {source}"] * bool(source)]


def frames() -> Iterator[FrameType]:
    """Yield the stack, innermost frame first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_third_party(part: object, model: object) -> bool:
    """Say whether a part of a model is a ready-made network from an installed library."""
    defined_in = type(part).__module__
    if _package(defined_in) in {*_FRAMEWORKS, "lightning_ext", _package(type(model).__module__)}:
        return False
    return is_installed(getattr(sys.modules.get(defined_in), "__file__", None) or "")


class UserLines:
    """Finds the line to blame for the operation that is running."""

    def __init__(self, model: object) -> None:
        # The model's own package is the user's code even when it is installed.
        self._own_package = _package(type(model).__module__)
        # The user's `trainer.fit(...)` is on the stack too, and is never the answer.
        self._outer_frames = set(frames())

    def find(self) -> tuple[str | None, int | None, bool]:
        """Return the innermost user's file and line, and whether that line made the call itself.

        With no code of the user's on the stack, a library's line stands in.
        """
        fallback: tuple[str | None, int | None] = (None, None)
        direct = True
        for frame in frames():
            if frame in self._outer_frames:
                break
            if frame.f_globals.get("__name__", "").startswith(_WATCHERS):
                continue
            package = _package(frame.f_globals.get("__name__", ""))
            file = frame.f_code.co_filename
            if package == "torch":
                continue
            if package not in _FRAMEWORKS and not file.startswith(STANDARD_LIBRARY):
                library = package == "lightning_ext" or is_installed(file)
                if not library or package == self._own_package != "lightning_ext":
                    return file, frame.f_lineno, direct
                if fallback[0] is None:
                    fallback = (file, frame.f_lineno)
            direct = False
        return *fallback, False
