"""What a traced step shows to train nothing: a term of its loss, or a layer that it throws away."""

from collections.abc import Iterator

from lightning_ext._diagnosis._loss._anatomy import (
    MOVES,
    REGRESSIONS,
    Anatomy,
    ancestors,
    is_layer,
    is_target,
)
from lightning_ext._diagnosis._loss._wording import Sign
from lightning_ext._diagnosis._tracing._causes import Diagnosis
from lightning_ext._diagnosis._tracing._graph import Operand, Operation
from lightning_ext._diagnosis._tracing._lineage import LineageTracker
from lightning_ext._diagnosis._tracing._sites import place

_NORMALISERS = {"log", "log1p", "lgamma", "xlogy", "entr", "logsumexp", "log_softmax"}
_LOOKUPS = {"embedding", "gather", "one_hot", "matmul", "scatter"} | MOVES


class IdleParts:
    """Looks through one step's losses."""

    def __init__(self, tracker: LineageTracker, values: Diagnosis) -> None:
        self._tracker, self._values = tracker, values

    def signs(self, anatomy: Anatomy) -> Iterator[Sign]:
        """Yield what is idle in one of them."""
        for addition in anatomy.sums():
            live = [term.operation for term in addition.operands if term.is_differentiable]
            yield from filter(None, map(_against_itself, live))
            if live and addition.shape == () and len(addition.operands) == 1:
                yield from self._left_torch(addition, addition.number)
            for term in addition.operands:
                if live and not term.is_differentiable:
                    yield from self._without_gradient(term, addition, live)
        for layer in filter(is_layer, ancestors(anatomy.loss)):
            yield from _made_anew(layer)
            yield from self._hidden_query(layer)

    def _left_torch(self, operation: Operation, number: float | None) -> Iterator[Sign]:
        if number and self._tracker.escapes:
            evidence = f"a Python number that changes at each step is added {place(operation.site)}"
            yield Sign("idle_term", operation.site, "python", evidence, number=number)

    def _without_gradient(
        self, term: Operand, addition: Operation, live: list[Operation]
    ) -> Iterator[Sign]:
        behind = list(ancestors(term.operation))
        if not set(live).isdisjoint(behind):
            return  # a straight-through estimator, or a trick on the logged value
        if term.lost:
            cut = min(term.lost, key=lambda cut: cut.order)
            evidence = f"a term is cut from the graph by `{cut.site.operation}` {place(cut.site)}"
            yield Sign("idle_term", cut.site, "cut", evidence, self._names(term.lost[cut]))
        elif term.numel > 1 or not self._values.peak(term.operation):
            return
        elif not behind[-1].operands and behind[-1].source is None:
            yield from self._left_torch(behind[-1], self._values.peak(behind[-1]))
        elif is_target(term):
            yield from _of_the_batch_alone(behind, addition, live)

    def _hidden_query(self, layer: Operation) -> Iterator[Sign]:
        for choice in ancestors(layer, lambda op: op is layer or op.name in _LOOKUPS):
            lost = choice.reaches & ~layer.reaches
            if choice.name == "argmin" and lost and layer.reaches & ~choice.reaches:
                evidence = (
                    f"a layer takes the code that `argmin` {place(choice.site)} has selected, so "
                    "its gradient cannot reach the query"
                )
                yield Sign("idle_term", choice.site, "through", evidence, self._names(lost))

    def _names(self, parameters: int) -> tuple[str, ...]:
        return tuple(name for name, bit in self._tracker.graph.bits.items() if parameters & bit)


def _made_anew(layer: Operation) -> Iterator[Sign]:
    weights = (o.operation for o in layer.operands if o.is_differentiable)
    for operation in (op for w in weights if not w.from_batch for op in ancestors(w)):
        if operation.source is not None and (site := operation.source.made_at):
            evidence = f"a layer is made {place(site)} on every step, with fresh weights"
            yield Sign("layer_made_anew", site, "anew", evidence)


def _of_the_batch_alone(
    behind: list[Operation], addition: Operation, live: list[Operation]
) -> Iterator[Sign]:
    # A likelihood has its normalising constant, and a kernel's formula serves the data too.
    shared = {op.site for term in live for op in ancestors(term) if op.from_trained}
    elsewhere = (op for op in behind if op.site.line != addition.site.line and not op.site.is_ours)
    if any(op.name in _NORMALISERS for op in behind) or any(op.site in shared for op in elsewhere):
        return
    reductions = (op for op in behind if any(operand.numel > 1 for operand in op.operands))
    if made := next(reductions, None):
        evidence = f"the term from `{made.name}` {place(made.site)} depends on the batch alone"
        yield Sign("idle_term", made.site, "constant", evidence)


def _against_itself(term: Operation) -> Sign | None:
    for loss in ancestors(term, lambda op: op.shape == ()):
        if loss.name in REGRESSIONS and len(loss.parents) > 1:
            first, second = (p.parents[0] if p.name == "detach" else p for p in loss.parents[:2])
            if first is second:
                evidence = f"`{loss.name}` {place(loss.site)} compares a tensor with itself"
                return Sign("idle_term", loss.site, "constant", evidence)
    return None
