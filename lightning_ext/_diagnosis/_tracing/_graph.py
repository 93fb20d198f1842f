"""The record of a traced step: its operations, and which parameters each tensor comes from.

A set of parameters is an integer with one bit for each, because sets are merged at every operation.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor

from lightning_ext._diagnosis._tracing._measures import peak
from lightning_ext._diagnosis._tracing._sites import Site


@dataclass(frozen=True)
class Source:
    """A tensor that came from outside the step."""

    kind: Literal["parameter", "buffer", "field", "other"]
    name: str = ""

    def __str__(self) -> str:
        if self.kind == "field":
            return f"`{self.name}`, which came from the batch,"
        return f"the {self.kind} `{self.name}`" if self.name else "a tensor from outside the step"


@dataclass(eq=False)
class Operation:
    """One call of a torch function, or a tensor that came from outside the step.

    Attributes:
        parents: What made its inputs.
        reaches: The parameters that backward can reach from its result.
        peaks: The largest magnitudes of its results, as positions in ``Graph.measures``.
        source: For a tensor from outside, which it is.
        after_cut: An input was cut from the graph.
    """

    site: Site
    parents: list["Operation"] = field(default_factory=list)
    reaches: int = 0
    peaks: list[int] = field(default_factory=list)
    source: Source | None = None
    after_cut: bool = False


@dataclass(eq=False)
class Cut:
    """A line where values go on but autograd does not, and what became of those values.

    Attributes:
        is_mask: The result is boolean, which is seldom the cut that matters.
        compared: The values were later set against a differentiable tensor, as a target is.
        computed_with: They were later added to one, or went into a trainable layer.
    """

    site: Site
    order: int
    is_mask: bool
    compared: bool = False
    computed_with: bool = False


@dataclass(frozen=True)
class Lineage:
    """What made a value, and for each cut behind it the parameters that are lost there."""

    operation: Operation
    lost: Mapping[Cut, int]


@dataclass(frozen=True)
class BackwardStep:
    """One autograd node's run. The peaks are positions in ``Graph.measures``."""

    operation: Operation
    received: list[int]
    passed_on: list[int]


class Graph:
    """Follows autograd's graph as it grows, and watches gradients pass through it.

    Asking the graph, and not the operations seen, keeps it right for in-place operations, views,
    custom functions and scripted modules.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.bits = {name: 1 << position for position, name in enumerate(parameters)}
        self.measures: list[Tensor] = []
        self.backward_steps: list[BackwardStep] = []
        self._bit_of = {id(parameters[name]): bit for name, bit in self.bits.items()}
        self._reaches: dict[Any, int] = {None: 0}
        self._hooks: list[Any] = []

    def measure(self, tensors: Iterable[Tensor | None]) -> list[int]:
        """Note the peaks of the floating-point tensors, and return their positions."""
        start = len(self.measures)
        for tensor in tensors:
            if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()):
                self.measures.append(peak(tensor))
        return list(range(start, len(self.measures)))

    def reaches(self, tensor: Tensor, maker: Operation, also: int = 0) -> int:
        """Return the parameters behind ``tensor``, counting ``also`` among them from now on.

        Nodes not met before are ``maker``'s.
        """
        if not tensor.requires_grad:
            return 0
        if tensor.grad_fn is None:
            return self._bit_of.get(id(tensor), 0)
        pending: list[Any] = [tensor.grad_fn]
        while pending:
            node = pending.pop()
            if node in self._reaches:
                continue
            children = [child for child, _ in node.next_functions]
            if unknown := [child for child in children if child not in self._reaches]:
                pending += [node, *unknown]
            elif hasattr(node, "variable"):
                self._reaches[node] = self._bit_of.get(id(node.variable), 0)
            else:
                self._reaches[node] = union(self._reaches[child] for child in children)
                self._hooks.append(node.register_hook(partial(self._on_backward, maker)))
        self._reaches[tensor.grad_fn] |= also
        return self._reaches[tensor.grad_fn]

    def _on_backward(self, maker: Operation, passed_on: Any, received: Any) -> None:
        try:
            step = BackwardStep(maker, self.measure(received), self.measure(passed_on))
        except Exception:  # a kind of tensor that cannot be measured must not end the training
            return
        self.backward_steps.append(step)

    def release(self) -> None:
        """Let go of autograd's nodes."""
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        self._reaches = {None: 0}


def union(sets: Iterable[int]) -> int:
    """Merge sets of parameters."""
    merged = 0
    for members in sets:
        merged |= members
    return merged
