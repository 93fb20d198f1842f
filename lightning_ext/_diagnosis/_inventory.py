"""List a model's parameters, the ones that it hides included, and who updates each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._diagnosis._tracing._sites import is_third_party

_PLAIN = (list, tuple, dict)


@dataclass(frozen=True)
class Inventory:
    """A model's parts by name.

    Attributes:
        hidden: For each parameter that is kept in a plain container, that attribute's name.
        libraries: For each parameter of a ready-made network, the library that it comes from.
    """

    parameters: dict[str, Tensor]
    modules: dict[str, nn.Module]
    hidden: dict[str, str]
    libraries: dict[str, str]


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
    return Inventory(parameters, modules, hidden, libraries)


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
