"""Read a traced step's record: where was each gradient lost, zeroed or made non-finite?"""

import dis
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile
from types import CodeType
from typing import Literal

from lightning_ext._utils.devices import read_numbers
from lightning_ext.callbacks._tracing._graph import Cut, Lineage, Operation, Source, union
from lightning_ext.callbacks._tracing._inventory import Site, owners
from lightning_ext.callbacks._tracing._trace import LineageTracker

_CHOICES = frozenset({"topk", "argmax", "argsort", "sort", "multinomial", "gumbel_softmax"})


_FILLS = re.compile("fill|full|where|setitem|tensor")


_SOFTMAX = re.compile("softmax|attention")


How = Literal[
    "cut",  # the values reach the loss, the graph does not
    "target",  # the same, but the values serve as a target: a stop-gradient teacher
    "escaped",  # the values left torch, and were not seen to come back
    "discarded",  # the result was computed and never reaches the loss
    "unused",  # no operation took the parameter
    "branch",  # either of those, but another batch may take another path
    "no_backward",  # backward was not called
    "dropped",  # the graph is whole, yet backward left no gradient
    "zeroed",  # backward turns to zero on its way to the parameter
    "weighted_zero",  # the same, at the factor of a whole term of the loss
    "masked",  # the same, where the batch's own mask or targets come in
    "zero_input",  # backward arrives, but the parameter's own operation gives zero
    "after_cut",  # the same, behind a cut: a cast to an integer makes small values 0
    "forward",  # a non-finite value arises in the forward pass
    "backward",  # or in the backward pass
]


@dataclass(frozen=True)
class Cause:
    """Plain values, so that ranks can exchange them. ``source`` names a bad input."""

    how: How
    site: Site | None = None
    source: Source | None = None

    def came_from(self, kind: str) -> bool:
        """Say whether the bad input is a `Source` of this kind."""
        return self.source is not None and self.source.kind == kind


class Diagnosis:
    """Answers questions about one finished trace."""

    def __init__(self, tracker: LineageTracker) -> None:
        self._recorder = tracker
        self._graph = tracker.graph
        self._read: list[float] | None = None
        self._arrivals: list[Operation] | None = None

    def missing(self, name: str) -> Cause:
        """Explain why a parameter has no gradient."""
        bit, tracker = self._graph.bits[name], self._recorder
        if union(reaches for _, reaches in tracker.losses) & bit:
            return Cause("dropped")
        if cuts := _cuts_of(bit, (lineage for lineage, _ in tracker.losses)):
            cut = max(cuts, key=lambda cut: (not cut.is_mask, cut.order))
            return Cause("target" if cut.compared and not cut.computed_with else "cut", cut.site)
        if cuts := _cuts_of(bit, tracker.escapes):
            return Cause("escaped", cuts[-1].site)
        if not tracker.used & bit:
            return Cause("branch" if self._is_named(name) else "unused")
        last = next(op for op in reversed(tracker.operations) if op.reaches & bit)
        return Cause("branch" if tracker.branches_on_batch else "discarded", last.site)

    def _is_named(self, parameter: str) -> bool:
        """Say whether code that ran names it after a branch, or an idle module around it."""
        codes, bits = self._recorder.codes, self._graph.bits
        named = {word for code in codes for word in _names_after_a_branch(code)}
        for part in owners(parameter):
            inside = union(bit for name, bit in bits.items() if f"{name}.".startswith(f"{part}."))
            if inside & self._recorder.used:
                return False
            holder, _, own = part.rpartition(".")
            is_layer_or_own = part != parameter or not holder
            if (is_layer_or_own and own in named) or holder in self._recorder.choices:
                return True
        return False

    def zero(self, name: str) -> Cause | None:
        """Find the earliest operation after a parameter at which a gradient still arrives."""
        if self._arrivals is None:
            steps = self._graph.backward_steps
            arrived = {step.operation for step in steps if any(self._peaks(step.received))}
            self._arrivals = [op for op in self._recorder.operations if op in arrived]
        bit = self._graph.bits[name]
        first = next((op for op in self._arrivals if op.reaches & bit), None)
        if first is None:
            return None
        if any(parent.reaches & bit for parent in first.parents):
            is_given = any(p.from_batch and not p.from_trained for p in first.parents)
            is_layer = any(p.source and p.from_trained for p in first.parents)
            if (is_given and not is_layer) or not all(o.numel for o in first.operands):
                return Cause("masked", first.site)
            weighs_a_term = first.name in ("mul", "rmul") and first.shape == ()
            return Cause("weighted_zero" if weighs_a_term else "zeroed", first.site)
        return Cause("after_cut" if first.after_cut else "zero_input", first.site)

    def follows_choice(self, modules: str) -> bool:
        """Say whether the model made a choice, as a router does, before it ran one of a list."""
        for operation in self._recorder.operations:
            if operation.site.module.startswith(f"{modules}."):
                return False
            is_near = operation.site.module.startswith(modules.rpartition(".")[0])
            if is_near and operation.name in _CHOICES and operation.from_trained:
                return True
        return False

    def non_finite(self) -> Cause | None:
        """Find where the NaN or inf that reaches the gradients is first made."""
        for lineage, _ in self._recorder.losses:
            if not self._finite(lineage.operation.peaks):
                return self._forward_origin(lineage.operation)
        for step in self._graph.backward_steps:
            if self._finite(step.received) and not self._finite(step.passed_on):
                # A NaN that `where` hid from the loss still comes back through the gradient.
                if self._has_nan(step.operation):
                    return self._forward_origin(step.operation)
                return Cause("backward", step.operation.site)
        return None

    def _forward_origin(self, operation: Operation) -> Cause:
        """Follow bad inputs back, NaN first. An inf that masks is not the cause of a NaN."""
        user = first_nan = operation
        while bad := [parent for parent in operation.parents if not self._finite(parent.peaks)]:
            user, operation = operation, max(bad, key=self._has_nan)
            first_nan = operation if self._has_nan(operation) else first_nan
        is_given_to_softmax = operation.source and _SOFTMAX.search(first_nan.site.operation)
        masks = _FILLS.search(operation.site.operation) or is_given_to_softmax
        if masks and self._has_nan(first_nan) and not self._has_nan(operation):
            return Cause("forward", first_nan.site)
        return Cause("forward", (user if operation.source else operation).site, operation.source)

    def peak(self, operation: Operation) -> float:
        """Return the largest magnitude of its results."""
        return max(self._peaks(operation.peaks), default=0.0)

    def extremes(self, loss: Operation) -> list[tuple[float, float]]:
        """Return the least and the greatest value of its first inputs."""
        ends = self._peaks(loss.extremes)
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _peaks(self, positions: list[int]) -> list[float]:
        if self._read is None:  # a healthy step is never read
            self._read = read_numbers(self._graph.measures)
        return [self._read[position] for position in positions]

    def _finite(self, positions: list[int]) -> bool:
        return all(map(math.isfinite, self._peaks(positions)))

    def _has_nan(self, operation: Operation) -> bool:
        return any(map(math.isnan, self._peaks(operation.peaks)))


@cache
def _names_after_a_branch(code: CodeType) -> set[str]:
    steps = dropwhile(lambda step: "_IF_" not in step.opname, dis.get_instructions(code))
    return {step.argval for step in steps if step.opcode in dis.hasname}


def _cuts_of(bit: int, lineages: Iterable[Lineage]) -> list[Cut]:
    return [cut for lineage in lineages for cut, lost in lineage.lost.items() if lost & bit]
