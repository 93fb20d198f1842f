"""Name what a trace sees: a model's parameters, hidden ones included, and the user's lines."""

import linecache
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._compat.torch import plain_attributes
from lightning_ext._utils.state import STANDARD_LIBRARY, is_installed

_PLAIN = (list, tuple, dict)

_FRAMEWORKS = frozenset({"torch", "lightning", "pytorch_lightning", "lightning_utilities"})
_WATCHERS = tuple(f"lightning_ext.{name}" for name in ("_compat", "_training", "callbacks"))
_PACKAGE_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


@dataclass(frozen=True)
class Inventory:
    """A model's parts by name.

    Attributes:
        hidden: For each parameter that is kept in a plain container, that attribute's name.
        libraries: For each parameter of a ready-made network, the library that it comes from.
        members: The modules that stand in a list or a dictionary with others of their class.
        may_be_idle: This package's modules whose gradient is zero on some kinds of data.
    """

    parameters: dict[str, Tensor]
    modules: dict[str, nn.Module]
    hidden: dict[str, str]
    libraries: dict[str, str]
    members: frozenset[str]
    may_be_idle: frozenset[str]


def take_inventory(model: nn.Module) -> Inventory:
    """Name hidden parts by their Python path, such as ``layers[0].weight``."""
    modules = dict(model.named_modules())
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    known = {id(part) for part in (*modules.values(), *parameters.values())}
    hidden = {}
    for attribute, path, part in list(_plainly_kept(modules)):
        if id(part) in known:
            continue
        if isinstance(part, nn.Module):
            modules |= {n: m for n, m in part.named_modules(prefix=path) if id(m) not in known}
        found = part.named_parameters(path) if isinstance(part, nn.Module) else [(path, part)]
        for name, parameter in found:
            if id(parameter) not in known:
                known.add(id(parameter))
                parameters[name], hidden[name] = parameter, attribute

    library_of: dict[str, str | None] = {}
    for name, module in modules.items():  # parents come first
        own = type(module).__module__.partition(".")[0] if is_third_party(module, model) else None
        library_of[name] = library_of.get(owner(name)) or own
    libraries = {name: found_in for name in parameters if (found_in := library_of.get(owner(name)))}
    idle = frozenset(name for name, m in modules.items() if hasattr(type(m), "_may_be_idle"))
    return Inventory(parameters, modules, hidden, libraries, frozenset(_members(modules)), idle)


def _members(modules: dict[str, nn.Module]) -> Iterator[str]:
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            kinds = Counter(map(type, module.children()))
            alike = (key for key, child in module.named_children() if kinds[type(child)] > 1)
            yield from (f"{name}.{key}".lstrip(".") for key in alike)


def owners(name: str) -> Iterator[str]:
    """Yield a parameter's name and those of the modules around it."""
    while name:
        yield name
        name = owner(name)


def owner(name: str) -> str:
    """Return the name of the module that holds a parameter or another module."""
    return name.rpartition(".")[0]


def _plainly_kept(
    modules: dict[str, nn.Module],
) -> Iterator[tuple[str, str, nn.Module | nn.Parameter]]:
    for prefix, module in modules.items():
        for name, value in plain_attributes(module).items():
            if isinstance(value, _PLAIN):
                attribute = f"{prefix}.{name}".lstrip(".")
                yield from ((attribute, *found) for found in _parts(attribute, value, depth=3))


def _parts(path: str, value: Any, depth: int) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    if isinstance(value, nn.Module | nn.Parameter):
        yield path, value
    elif depth and isinstance(value, _PLAIN):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for position, (key, item) in enumerate(items):
            found = list(_parts(f"{path}[{key!r}]", item, depth - 1))
            if not found and position >= 16 and not isinstance(item, FunctionType):
                return  # a vocabulary or a list of outputs, which may be very long
            yield from found


def groups_by_parameter(optimizers: Sequence[Optimizer]) -> dict[int, tuple[int, int]]:
    """Map the id of each tensor that is held to the numbers of its optimizer and its group."""
    return {
        id(parameter): (which, position)
        for which, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
    }


def strays(optimizers: Sequence[Optimizer], inventory: Inventory) -> dict[str, Tensor]:
    """Return the trainable tensors that an optimizer holds and the model does not."""
    in_model = {id(parameter) for parameter in inventory.parameters.values()}
    return {
        f"optimizers[{which}].param_groups[{position}]['params'][{index}]": parameter
        for which, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
        if parameter.requires_grad and id(parameter) not in in_model
    }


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
    return [f'    File "{site.file}", line {site.line}', *([f"      {source}"] if source else [])]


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
        self.codes: set[CodeType] = set()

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
                    self.codes.add(frame.f_code)
                    return file, frame.f_lineno, direct
                if fallback[0] is None:
                    fallback = (file, frame.f_lineno)
            direct = False
        return *fallback, False
