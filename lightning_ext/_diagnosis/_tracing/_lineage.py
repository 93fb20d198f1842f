"""Work out, for each operation of a traced step, whether it cuts the graph."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from lightning_ext._core import fields_of, viewed_tensor
from lightning_ext._diagnosis._tracing._graph import (
    Cut,
    Graph,
    Lineage,
    Operand,
    Operation,
    Source,
    union,
)
from lightning_ext._diagnosis._tracing._sites import Site, UserLines, frames

LEAVES_TORCH = frozenset({"item", "tolist", "numpy", "array", "float()", "int()"})
_JOINS = frozenset({"add", "radd", "iadd", "cat", "concat", "concatenate", "stack", "setitem"})
_NAMES_GRADIENTS = frozenset({"grad", "grad_fn", "base"})
_COMPARES = re.compile("_loss$|^kl_div$|^sub$")


@dataclass
class Inputs:
    """What is known of an operation before it runs. The names are those of `Operation`."""

    operands: list[Operand] = field(default_factory=list)
    reaches: int = 0
    has_parameter: bool = False
    number: float | None = None
    extremes: list[int] = field(default_factory=list)


class LineageTracker:
    """Builds the record of a step from the operations that it is shown.

    Attributes:
        operations: In the order in which they ran.
        escapes: The values that the user's code took out of torch, with ``item`` and the like.
        losses: What was given to backward, with the parameters that it reaches.
        used: The parameters that some operation took.
        modules: The names of the modules that are running, outermost first.
    """

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], batch: Any) -> None:
        self.graph = Graph(parameters)
        self.operations: list[Operation] = []
        self.escapes: list[Lineage] = []
        self.losses: list[tuple[Lineage, int]] = []
        self.used = 0
        self.modules = [""]
        self._lines = UserLines(model)
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._sources = WeakIdKeyDictionary(
            {buffer: Source("buffer", name) for name, buffer in model.named_buffers()}
        )
        fields = fields_of(batch).items()
        self._sources.update(
            {f: Source("field", name) for name, f in fields if isinstance(f, Tensor)}
        )
        self._is_batch_opaque = not any(isinstance(f, Tensor) for _, f in fields)
        self._lineages = WeakIdKeyDictionary()
        self._escaped: dict[int, tuple[object, Lineage]] = {}
        self._cuts: dict[tuple[object, ...], Cut] = {}
        self._no_grad_block: Site | None = None

    def note_no_grad(self) -> None:
        """Remember the line that turns autograd off, which is the cause for the whole block."""
        self._no_grad_block = Site("no_grad", self.modules[-1], *self._lines.find()[:2])

    def note_loss(self, loss: Tensor) -> None:
        lineage = self._lineage(loss)
        if all(lineage is not known for known, _ in self.losses):
            self.losses.append((lineage, self._reaches(loss, lineage)))

    def note_parameter(self, parameter: Tensor) -> None:
        """Remember the line on which the step has made a weight."""
        if id(parameter) not in self._names:
            site = Site("Parameter", self.modules[-1], *self._lines.find()[:2])
            self._sources[parameter] = Source("other", made_at=site)

    def before(self, name: str, args: Any, kwargs: Any) -> Inputs:
        """Describe an operation's inputs, before it can change them in place."""
        inputs, tensors = Inputs(), []
        for value in self._leaves(_value_arguments(name, args, kwargs)):
            if isinstance(value, Lineage):
                inputs.operands.append(Operand(value.operation, (), False, value.lost))
                continue
            lineage = self._lineage(value)
            made, reaches = lineage.operation, self._reaches(value, lineage)
            # A tensor that is newly made may require grad, and still lead back to nothing.
            is_live = bool(reaches) or (
                value.requires_grad and made.from_trained and not lineage.lost
            )
            inputs.operands.append(Operand(made, _shape(value), is_live, lineage.lost))
            inputs.reaches |= reaches
            inputs.has_parameter |= value.requires_grad and id(value) in self._names
            tensors.append(value)
        second = kwargs.get("dim", args[1] if len(args) > 1 else None)
        if isinstance(second, int | float):
            inputs.number = second
        if _COMPARES.search(name) and all(tensor.is_floating_point() for tensor in tensors[:1]):
            inputs.extremes = self.graph.measure_extremes(
                t for t in tensors[:2] if t.is_floating_point()
            )
        return inputs

    def after(self, name: str, inputs: Inputs, result: Any) -> Operation | None:
        """Record an operation's result."""
        reaches, has_parameter = inputs.reaches, inputs.has_parameter
        results = [r for r in self._leaves(result) if isinstance(r, Tensor)]
        results = [r for r in results if id(r) not in self._names]  # an optimizer's own update
        if not results and name not in LEAVES_TORCH:
            return None
        file, line, direct = self._lines.find()
        site = Site(name, self.modules[-1], file, line)
        operation = Operation(site, inputs.operands, reaches, extremes=inputs.extremes)
        operation.shape = _shape(results[0]) if results else None
        if "softmax" not in name:
            operation.number = inputs.number
        elif operation.shape:  # without one, torch takes the first dimension that is no batch's
            dim = len(operation.shape) not in (1, 3) if inputs.number is None else inputs.number
            operation.dim = int(dim) % len(operation.shape)
        self.operations.append(operation)
        self.used |= reaches
        if torch.is_grad_enabled():
            self._no_grad_block = None
        lost = self._merge(name, inputs.operands, reaches, has_parameter)
        operation.after_cut = bool(lost)

        if not results:
            lineage = Lineage(operation, self._cut(lost, site, reaches, no_target=True))
            self._escaped[id(result)] = (result, lineage)
            if direct:  # loggers and other callbacks read values all the time
                self.escapes.append(lineage)
            return operation
        if "empty" not in name:  # fresh memory may hold NaN
            operation.peaks = self.graph.measure(results)
        for tensor in results:
            if tensor.grad_fn is not None and torch.is_grad_enabled():
                self.graph.reaches(tensor, operation)
                lineage = Lineage(operation, lost)
            else:
                is_mask = tensor.dtype == torch.bool
                lineage = Lineage(operation, self._cut(lost, site, reaches, has_parameter, is_mask))
            self._lineages[tensor] = lineage
            if name.endswith("_") and (base := viewed_tensor(tensor)) is not None:
                self._lineages[base] = lineage
        return operation

    def release(self) -> None:
        self.graph.release()
        self._escaped.clear()
        self._lineages = WeakIdKeyDictionary()

    def _reaches(self, tensor: Tensor, lineage: Lineage) -> int:
        """Count in what a custom function used inside, which its own backward takes care of."""
        inside = 0
        if isinstance(tensor.grad_fn, BackwardCFunction):
            inside = union(v for cut, v in lineage.lost.items() if cut.site.operation == "Function")
        return self.graph.reaches(tensor, lineage.operation, also=inside)

    def _merge(
        self, name: str, operands: list[Operand], reaches: int, has_parameter: bool
    ) -> dict[Cut, int]:
        """Pool what the inputs have lost, less what another input still reaches."""
        merged: dict[Cut, int] = {}
        meets_gradient = bool(reaches) and torch.is_grad_enabled()
        for operand in operands:
            for cut, lost in operand.lost.items():
                if not lost & ~reaches:
                    continue
                merged[cut] = merged.get(cut, 0) | lost & ~reaches
                if meets_gradient:
                    joined = not cut.compared and name.rstrip("_") in _JOINS
                    cut.computed_with |= joined or has_parameter
                    cut.compared = True
        return merged

    def _cut(
        self,
        lost: dict[Cut, int],
        site: Site,
        reaches: int,
        no_target: bool,
        is_mask: bool = False,
    ) -> dict[Cut, int]:
        """Add to ``lost`` that the parameters in ``reaches`` end at ``site``.

        ``no_target`` marks what cannot be a teacher's answer: `weight.data`, or a Python number.
        """
        if not reaches:
            return lost
        if not torch.is_grad_enabled():
            if any(f.f_globals.get("__name__") == "torch.autograd.function" for f in frames()):
                self._no_grad_block = replace(site, operation="Function")
            site = self._no_grad_block = self._no_grad_block or replace(site, operation="no_grad")
            no_target = is_mask = False
        # One line that runs in many layers is one cause.
        key = (site.operation, site.file, site.line, is_mask)
        cut = self._cuts.setdefault(key, Cut(site, len(self._cuts), is_mask))
        cut.computed_with |= no_target
        return {**lost, cut: lost.get(cut, 0) | reaches}

    def _lineage(self, tensor: Tensor) -> Lineage:
        lineage: Lineage | None = self._lineages.get(tensor)
        if lineage is None:
            name = self._names.get(id(tensor))
            source = self._sources.get(tensor, Source("other"))
            source = Source("parameter", name) if name else source
            site = Site("input", self.modules[-1])
            operation = Operation(site, peaks=self.graph.measure([tensor]), source=source)
            operation.shape = _shape(tensor)
            is_weight = isinstance(tensor, nn.Parameter)
            operation.from_trained = tensor.requires_grad and source.kind != "field"
            operation.from_frozen = is_weight and not tensor.requires_grad
            is_unknown = source.kind == "other" and not is_weight
            operation.from_batch = source.kind == "field" or (is_unknown and self._is_batch_opaque)
            lineage = self._lineages[tensor] = Lineage(operation, {})
        return lineage

    def _leaves(self, value: Any) -> Iterator[Tensor | Lineage]:
        """Yield the tensors in ``value``, and the lineages of Python values that were tensors."""
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, float | list | np.ndarray) and id(value) in self._escaped:
            yield self._escaped[id(value)][1]
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._leaves(item)


def _value_arguments(name: str, args: Any, kwargs: Any) -> Any:
    """Leave out the arguments that only lend their shape, dtype or device."""
    if name in _NAMES_GRADIENTS or name.endswith("_like"):
        return ()
    if name.startswith("new"):
        return args[1:], kwargs
    if name == "to" or name.endswith("_as"):
        return args[:1]
    return args, kwargs


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.size(0), -1) if tensor.is_nested else tuple(tensor.shape)
