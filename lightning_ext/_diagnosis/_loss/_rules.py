"""What one traced step shows to be wrong with its loss."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

from lightning_ext._diagnosis._findings import Kind
from lightning_ext._diagnosis._loss._anatomy import Anatomy, ancestors, is_layer, is_target
from lightning_ext._diagnosis._tracing._causes import Diagnosis
from lightning_ext._diagnosis._tracing._graph import Operand, Operation
from lightning_ext._diagnosis._tracing._lineage import LineageTracker
from lightning_ext._diagnosis._tracing._sites import Site, place

_WANT_LOGITS = {"cross_entropy", "log_softmax", "binary_cross_entropy_with_logits"}
_WANT_LOGITS |= {"multilabel_soft_margin_loss", "log_sigmoid"}
_WANT_LOGS = {"nll_loss", "kl_div", "ctc_loss"}
_REGRESSIONS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_PAIRINGS = _REGRESSIONS | {"sub", "rsub", "subtract", "mul", "rmul", "multiply"}
_SOFTMAXES = {"softmax", "log_softmax"}
_RANGES = {"softmax": (0, 1), "sigmoid": (0, 1), "hardsigmoid": (0, 1), "relu6": (0, 6)}
_RANGES |= {"tanh": (-1, 1), "softsign": (-1, 1), "hardtanh": (-1, 1)}
_ONE_SIDED = {"relu", "softplus"}
# These pass values on, but perhaps not all of them, or in another order.
_MOVES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"}
_MOVES |= {"permute", "transpose", "movedim", "t", "T", "mT", "getitem", "index_select", "narrow"}
_MOVES |= {"to", "float", "double", "type_as", "cat", "stack", "where", "masked_fill", "mean"}
_MOVES |= {"dropout", "view_as", "reshape_as", "masked_select", "expand"}
_LOGS = {"log", "add", "clamp", "clamp_min"}  # with an epsilon
_NORMALISERS = {"log", "log1p", "lgamma", "xlogy", "entr", "logsumexp", "log_softmax"}
_LOOKUPS = {"embedding", "getitem", "index_select", "gather", "one_hot", "matmul", "scatter"}


@dataclass(frozen=True)
class Sign:
    """A fault as one step shows it. It is the same fault on another step if this is equal.

    Attributes:
        fix: The key of its advice.
        certain: If not, it may be meant, and is reported only if the loss fails to fall.
        number: It counts only if this changes from step to step, if it is given.
    """

    kind: Kind
    site: Site
    fix: str
    evidence: str = field(compare=False)
    parameters: tuple[str, ...] = field(default=(), compare=False)
    certain: bool = True
    number: float | None = field(default=None, compare=False)


def signs_in(tracker: LineageTracker) -> list[Sign]:
    """Return a step's signs, with one for each line at most."""
    rules, by_line = _Rules(tracker), dict[object, Sign]()
    for lineage, _ in tracker.losses:
        for sign in rules.of(Anatomy(lineage.operation)):
            by_line.setdefault((sign.site.file, sign.site.line), sign)
    return list(by_line.values())


class _Rules:
    def __init__(self, tracker: LineageTracker) -> None:
        self._tracker, self._values = tracker, Diagnosis(tracker)

    def of(self, anatomy: Anatomy) -> Iterator[Sign]:
        for operation in anatomy.tail:
            yield from self._wrong_values(operation)
            yield from self._wrong_dimension(operation)
            yield from self._softmax_over_rows(operation)
            yield from self._broadcast(operation)
        for addition in anatomy.sums():
            yield from self._idle_terms(addition)
        yield from self._behind(anatomy.loss)

    def _wrong_values(self, loss: Operation) -> Iterator[Sign]:
        name, made = loss.name, _producer(loss)
        ends = self._values.extremes(loss)
        if name in _WANT_LOGITS and made.name in {*_RANGES, *_ONE_SIDED}:
            what = "probabilities" if made.name in ("softmax", "sigmoid") else "confined values"
            evidence = f"`{name}` wants logits, but gets {what} from `{made.name}`"
            yield Sign("wrong_loss_input", made.site, "logits", f"{evidence} {place(made.site)}")
        elif name in _WANT_LOGS and ends and ends[0][1] > 1e-2:
            is_softmax = made.name in ("softmax", "sigmoid")
            what = (
                f"probabilities from `{made.name}`"
                if is_softmax
                else f"values up to {ends[0][1]:.3g}"
            )
            site = made.site if is_softmax else loss.site
            evidence = f"`{name}` wants log-probabilities, which are at most 0, but gets {what}"
            yield Sign("wrong_loss_input", site, "logs", f"{evidence} {place(site)}")
        elif (
            name in _REGRESSIONS | {"sub"}
            and len(ends) > 1
            and made.name in {*_RANGES, *_ONE_SIDED}
        ):
            low, high = _RANGES.get(made.name, (0, float("inf")))
            targets = (e for o, e in zip(loss.operands, ends, strict=False) if is_target(o))
            least, most = next(targets, (low, low))
            if least < low - 0.5 or most > high + 0.5:
                evidence = (
                    f"`{made.name}` {place(made.site)} keeps the output between {low} and {high}, "
                    f"but the targets run from {least:.3g} to {most:.3g}"
                )
                # Noise or a mark for missing values can lie outside as well.
                certain = name != "sub" and made.name in _RANGES
                yield Sign("wrong_loss_input", made.site, "range", evidence, certain=certain)

    def _wrong_dimension(self, operation: Operation) -> Iterator[Sign]:
        shape = operation.operands[0].shape if operation.operands else ()
        if prod(shape) < 2:
            return
        name, site = operation.name, operation.site
        dim = {"cross_entropy": min(1, len(shape) - 1)}.get(name, operation.dim)
        if name in {*_SOFTMAXES, "cross_entropy"} and dim is not None and shape[dim] == 1:
            evidence = f"`{name}` {place(site)} runs over one class, as its input is {list(shape)}"
            yield Sign("wrong_softmax", site, "one_class", evidence)
        made = _producer(operation, also=_LOGS)
        if (
            name in ("nll_loss", "kl_div", "cross_entropy")
            and made.name in _SOFTMAXES
            and len(shape) > 1
        ):
            classes, own = shape[-1 if name == "kl_div" else 1], made.operands[0].shape
            if (
                made.dim is not None
                and own[made.dim] != classes
                and classes in own
                and prod(own) == prod(shape)
            ):
                evidence = (
                    f"`{made.name}` {place(made.site)} runs over dimension {made.dim} of "
                    f"{list(own)}, and not over the {classes} classes"
                )
                yield Sign(
                    "wrong_softmax", made.site, "dimension", evidence, certain=name != "kl_div"
                )

    def _softmax_over_rows(self, operation: Operation) -> Iterator[Sign]:
        """A cross-entropy by hand picks each row's class, by its number or by a one-hot mask."""
        targets = [operand.operation for operand in operation.operands if is_target(operand)]
        is_one_hot = any(op.name == "one_hot" for target in targets for op in ancestors(target))
        picks = operation.name in ("gather", "getitem") or (operation.name == "mul" and is_one_hot)
        made = _producer(operation, also=_LOGS)
        shape = made.shape or ()
        if targets and picks and made.dim == 0 and len(shape) == 2 and 1 < shape[1] != shape[0]:
            evidence = f"`{made.name}` {place(made.site)} runs over the rows of {list(shape)}"
            yield Sign("wrong_softmax", made.site, "dimension", evidence)

    def _broadcast(self, operation: Operation) -> Iterator[Sign]:
        if operation.name not in _PAIRINGS or len(operation.operands) < 2:
            return
        first, second = sorted(operation.operands[:2], key=is_target)
        if not is_target(second) or not first.operation.from_trained or first.numel != second.numel:
            return
        if prod(grown := _broadcast_shape(first.shape, second.shape)) > first.numel:
            evidence = (
                f"`{operation.name}` {place(operation.site)} makes {list(grown)} of an output "
                f"{list(first.shape)} and a target {list(second.shape)}, so each output meets "
                "other rows' targets"
            )
            # Whoever wants all pairs gives both sides their new dimension, or the output its own.
            is_meant = len(first.shape) == len(second.shape) or (
                first.operation.name in ("unsqueeze", "getitem")
                and len(first.shape) > len(second.shape)
            )
            certain = operation.name in _REGRESSIONS or not is_meant
            yield Sign("broadcast", operation.site, "broadcast", evidence, certain=certain)

    def _idle_terms(self, addition: Operation) -> Iterator[Sign]:
        live = [operand.operation for operand in addition.operands if operand.is_differentiable]
        if live and len(addition.operands) == 1 and self._tracker.escapes and addition.number:
            evidence = f"a Python number that changes at each step is added {place(addition.site)}"
            yield Sign("idle_term", addition.site, "python", evidence, number=addition.number)
        for operand in addition.operands if live else ():
            if sign := self._idle_term(operand, live):
                yield sign

    def _idle_term(self, operand: Operand, others: list[Operation]) -> Sign | None:
        term = operand.operation
        if operand.is_differentiable:
            own = (op for op in ancestors(term, lambda op: op.shape == ()) if op.name in _PAIRINGS)
            twin = next((op for op in own if op.name in _REGRESSIONS and _has_twins(op)), None)
            evidence = "is always 0, as it sets a tensor against itself"
            return (
                None
                if twin is None
                else Sign(
                    "idle_term",
                    twin.site,
                    "constant",
                    f"`{twin.name}` {place(twin.site)} {evidence}",
                )
            )
        behind = list(ancestors(term))
        if any(other in behind for other in others):
            return None  # a straight-through estimator, or a trick on the logged value
        if operand.lost:
            cut = min(operand.lost, key=lambda cut: cut.order)
            evidence = f"a term is cut from the graph by `{cut.site.operation}` {place(cut.site)}"
            return Sign("idle_term", cut.site, "cut", evidence, self._names(operand.lost[cut]))
        own = (op for op in behind if op.source is None and any(o.numel > 1 for o in op.operands))
        made = next(own, None)
        is_normaliser = any(op.name in _NORMALISERS for op in behind)
        if made and is_target(operand) and not is_normaliser and self._values.peak(term):
            evidence = f"the term from `{made.name}` {place(made.site)} depends on the batch alone"
            return Sign("idle_term", made.site, "constant", evidence)
        return None

    def _behind(self, loss: Operation) -> Iterator[Sign]:
        """Look through the whole model, for new layers and for a lookup that hides its query."""
        for operation in ancestors(loss):
            if operation.source is not None and (site := operation.source.made_at):
                evidence = f"a layer is made {place(site)} on every step, with fresh weights"
                yield Sign("layer_made_anew", site, "anew", evidence)
            if operation.reaches and is_layer(operation) and (choice := _nearest_code(operation)):
                lost = choice.reaches & ~operation.reaches
                if lost and operation.reaches & ~choice.reaches:
                    evidence = (
                        f"a layer works on what `{choice.name}` {place(choice.site)} has found, "
                        "so its loss cannot reach what was looked for"
                    )
                    yield Sign("idle_term", choice.site, "through", evidence, self._names(lost))

    def _names(self, parameters: int) -> tuple[str, ...]:
        return tuple(name for name, bit in self._tracker.graph.bits.items() if parameters & bit)


def _producer(loss: Operation, also: frozenset[str] | set[str] = frozenset()) -> Operation:
    """Return what has computed the values of the model's output that ``loss`` takes."""
    operation = loss
    while sources := [parent for parent in operation.parents if parent.from_trained]:
        if operation is not loss and operation.name == "mean" and sources[0].name != "softmax":
            break  # pooled features have passed an activation, and say nothing of the logits
        operation = sources[0]
        if operation.name not in _MOVES | also:
            break
    return operation


def _nearest_code(layer: Operation) -> Operation | None:
    def is_lookup(operation: Operation) -> bool:
        return operation is layer or operation.name in _LOOKUPS | _MOVES

    found = (op for op in ancestors(layer, is_lookup) if op.name == "argmin" and op.reaches)
    return next(found, None)


def _has_twins(operation: Operation) -> bool:
    first, second, *_ = (*operation.parents, None, None)
    return first is second or (
        second is not None and second.name == "detach" and second.parents == [first]
    )


def _broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    size = max(len(first), len(second))
    return tuple(map(max, *((1,) * (size - len(shape)) + shape for shape in (first, second))))
