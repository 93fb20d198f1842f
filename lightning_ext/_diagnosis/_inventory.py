"""List a model's parameters, the ones that it hides included, and who updates each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from lightning_ext._core import read_numbers
from lightning_ext._diagnosis._tracing._measures import fingerprint
from lightning_ext._diagnosis._tracing._sites import is_third_party

_PLAIN = (list, tuple, dict)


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


def averages(inventory: Inventory) -> set[str]:
    """Name the modules that may keep an average: torch's own, and copies of a whole network.

    It waits for the device, so it is for the start of a fit, when a copy still equals its original.
    """
    real = {
        n: p for n, p in inventory.parameters.items() if not nn.parameter.is_lazy(p) and p.numel()
    }
    inside: defaultdict[str, list[str]] = defaultdict(list)
    for name in real:
        for module in owners(owner(name)):
            inside[module].append(name)
    least, alike = sum(p.numel() for p in real.values()) / 4, defaultdict(list)
    for module, names in inside.items():
        if module not in inventory.members and sum(real[name].numel() for name in names) >= least:
            alike[tuple(real[name].shape for name in names)].append(module)
    found = {name for name, m in inventory.modules.items() if isinstance(m, AveragedModel)}
    for first, second in (pair for group in alike.values() for pair in combinations(group, 2)):
        pairs = [(real[a], real[b]) for a, b in zip(inside[first], inside[second], strict=True)]
        if inside[first] != inside[second] and all(
            read_numbers([fingerprint(a) == fingerprint(b) for a, b in pairs])
        ):
            found |= {first, second}
    return found


def owner(name: str) -> str:
    """Return the name of the module that holds a parameter or another module."""
    return name.rpartition(".")[0]


def _plainly_kept(
    modules: dict[str, nn.Module],
) -> Iterator[tuple[str, str, nn.Module | nn.Parameter]]:
    for prefix, module in modules.items():
        for name, value in vars(module).items():
            if name not in ("_modules", "_parameters", "_buffers") and isinstance(value, _PLAIN):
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
