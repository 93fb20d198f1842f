"""What a traced step shows to be wrong with the output that its loss is given."""

import math
from collections.abc import Collection, Iterator

from lightning_ext._diagnosis._loss._anatomy import MOVES, REGRESSIONS, ancestors, is_target
from lightning_ext._diagnosis._loss._wording import Sign
from lightning_ext._diagnosis._tracing._causes import Diagnosis
from lightning_ext._diagnosis._tracing._graph import Operation
from lightning_ext._diagnosis._tracing._sites import place

_PROBABILITIES = {"softmax", "sigmoid"}
_SOFTMAXES = {"softmax", "log_softmax"}
_RANGES = dict.fromkeys([*_PROBABILITIES, "hardsigmoid"], (0.0, 1.0))
_RANGES |= dict.fromkeys(["tanh", "softsign"], (-1.0, 1.0))
_RANGES |= dict.fromkeys(["relu", "softplus"], (0.0, math.inf))

_WANT_LOGITS = {"cross_entropy", "log_softmax", "binary_cross_entropy_with_logits"}
_WANT_LOGITS |= {"multilabel_soft_margin_loss", "log_sigmoid"}
_WANT_PROBABILITIES = {"binary_cross_entropy", "log"}
_WANT_LOGS = {"nll_loss", "kl_div", "ctc_loss"}
_PAIRINGS = REGRESSIONS | {"sub", "rsub", "subtract", "mul", "rmul", "multiply"}


def signs_at(operation: Operation, values: Diagnosis) -> Iterator[Sign]:
    """Yield what is wrong at one of the operations between the last layers and the loss."""
    if operation.operands:
        yield from _not_logits(operation)
        yield from _not_logs(operation, values)
        yield from _out_of_range(operation, values)
        yield from _one_class(operation)
        yield from _wrong_dimension(operation)
        yield from _broadcast(operation)


def _not_logits(loss: Operation) -> Iterator[Sign]:
    if loss.name in _WANT_PROBABILITIES and (inner := _producer(loss)).name in _PROBABILITIES:
        loss = inner
    elif loss.name not in _WANT_LOGITS:
        return
    made = _producer(loss)
    if made.name in _RANGES or (made.name == "log_softmax" and "binary" in loss.name):
        what = "probabilities" if made.name in _PROBABILITIES else "confined values"
        evidence = f"`{loss.name}` wants logits, but gets {what} from {_named(made)}"
        yield Sign("wrong_loss_input", made.site, "logits", evidence)


def _not_logs(loss: Operation, values: Diagnosis) -> Iterator[Sign]:
    if loss.name not in _WANT_LOGS or not (ends := values.extremes(loss)) or not ends[0][1] > 0.01:
        return
    wants = f"`{loss.name}` wants log-probabilities, which are at most 0, but gets"
    if (made := _producer(loss)).name in _PROBABILITIES:
        # Without a reduction it may only be picking each row's class.
        certain = loss.shape == () or loss.name != "nll_loss"
        evidence = f"{wants} probabilities from {_named(made)}"
        yield Sign("wrong_loss_input", made.site, "logs", evidence, certain=certain)
    else:
        evidence = f"{wants} values up to {ends[0][1]:.3g} {place(loss.site)}"
        yield Sign("wrong_loss_input", loss.site, "logs", evidence)


def _out_of_range(loss: Operation, values: Diagnosis) -> Iterator[Sign]:
    if loss.name not in {*REGRESSIONS, "sub"} or (made := _producer(loss)).name not in _RANGES:
        return
    low, high = _RANGES[made.name]
    for operand, (least, most) in zip(loss.operands, values.extremes(loss), strict=False):
        # Noise may take a target a little way outside.
        if is_target(operand) and max(low - least, most - high) > max(0.5, (most - least) / 5):
            evidence = (
                f"{_named(made)} keeps the output between {low:g} and {high:g}, but the targets "
                f"run from {least:.3g} to {most:.3g}"
            )
            # Before a reduction, a mark for missing values may still be masked.
            yield Sign("wrong_loss_input", made.site, "range", evidence, certain=loss.shape == ())


def _one_class(operation: Operation) -> Iterator[Sign]:
    shape = operation.operands[0].shape
    dim = min(1, len(shape) - 1) if operation.name == "cross_entropy" else operation.dim
    if dim is not None and math.prod(shape) > 1 and shape[dim] == 1:
        evidence = f"{_named(operation)} runs over one class, as its input is {list(shape)}"
        yield Sign("wrong_softmax", operation.site, "one_class", evidence)


def _wrong_dimension(loss: Operation) -> Iterator[Sign]:
    made = _producer(loss, also={"log", "clamp", "clamp_min"})
    given = next((o.shape for o in loss.operands if o.operation.from_trained), ())
    if made.name not in _SOFTMAXES or made.dim is None or not made.shape or not given:
        return
    shape = made.shape
    misses_classes = (
        loss.name in ("nll_loss", "cross_entropy")
        and len(given) > 1
        and math.prod(shape) == math.prod(given)
        and shape[made.dim] != given[1]
        and given[1] in shape
    )
    targets = [operand for operand in loss.operands if is_target(operand)]
    # A ranking loss puts its targets through a softmax over the rows as well.
    ranks = any(op.name in _SOFTMAXES for t in targets for op in ancestors(t.operation))
    is_over_rows = made.dim == 0 and (
        (shape == given and len(shape) == 2 and shape[1] > 1)
        or (loss.name == "binary_cross_entropy" and math.prod(shape) == given[0] > 1)
    )
    by_row = any(t.shape in (shape, shape[:1], (shape[0], 1)) for t in targets)
    if misses_classes or (is_over_rows and by_row and not ranks and loss.name != "masked_fill"):
        evidence = f"{_named(made)} runs over dimension {made.dim} of {list(shape)}"
        yield Sign("wrong_softmax", made.site, "dimension", f"{evidence}, and not over the classes")


def _broadcast(operation: Operation) -> Iterator[Sign]:
    if operation.name not in _PAIRINGS or len(operation.operands) < 2:
        return
    output, target = sorted(operation.operands[:2], key=is_target)
    if not is_target(target) or not output.operation.from_trained or output.numel != target.numel:
        return
    size = max(len(output.shape), len(target.shape))
    grown = list(map(max, *((1,) * (size - len(o.shape)) + o.shape for o in (output, target))))
    if math.prod(grown) > output.numel:
        evidence = (
            f"{_named(operation)} broadcasts an output {list(output.shape)} and a target "
            f"{list(target.shape)} to {grown}, so outputs are compared with the wrong targets"
        )
        # Whoever wants all pairs gives both sides their new dimension, or the output its own.
        is_widened = output.operation.name in ("unsqueeze", "getitem") and len(output.shape) == size
        is_by_hand = operation.name not in REGRESSIONS
        is_meant = len(output.shape) == len(target.shape) or (is_widened and is_by_hand)
        yield Sign("broadcast", operation.site, "broadcast", evidence, certain=not is_meant)


def _producer(loss: Operation, also: Collection[str] = ()) -> Operation:
    """Return what has computed the values of the model's output that ``loss`` takes."""
    operation = loss
    while sources := [parent for parent in operation.parents if parent.from_trained]:
        if operation is not loss and operation.name == "mean" and sources[0].name != "softmax":
            break  # pooled features have passed an activation, and say nothing of the logits
        operation = sources[0]
        is_epsilon = operation.name == "add" and abs(operation.number or 1) < 1e-3
        is_filling = operation.name == "mul" and operation.parents[0].name == "xor"
        if operation.name not in {*MOVES, *also} and not is_epsilon and not is_filling:
            break
    return operation


def _named(operation: Operation) -> str:
    return f"`{operation.name}` {place(operation.site)}"
