"""Tell when a loss has stopped falling, and find the cause by experiments, which a rerun undoes."""

import copy
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import mean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._compat.torch import map_tensors
from lightning_ext._utils.batches import copy_of, count_rows, take_rows
from lightning_ext._utils.state import Snapshot
from lightning_ext.callbacks._check import Finding, Kind
from lightning_ext.callbacks._tracing._graph import Operation
from lightning_ext.callbacks._tracing._inventory import Site, place
from lightning_ext.callbacks._tracing._rerun import MicroBatch, Rerun, rerunning, traced_run
from lightning_ext.callbacks.loss_check._messages import Sign, worded
from lightning_ext.callbacks.loss_check._rules import Anatomy, ancestors

_FIRST = 5

logger = logging.getLogger(__name__)

_USUAL_RATE = 3e-3  # Adam's, at which most small models fit a batch

# These, and the shares by which this package judges a loss, are rules of thumb. The tests hold them
# to finding each planted fault and to reporting nothing on each healthy model.
STEPS_TO_FIT = 100
_ROWS_TO_FIT = 16
_MOST_BYTES_COMPARED = 2**28
_ODD_SIZES = (7, 11, 13, 5)  # so that no other dimension is taken for the rows


class Course:
    """A run's first losses, and its latest.

    Args:
        patience: How many steps it must have seen. It judges by the last three quarters of as many.
    """

    def __init__(self, patience: int) -> None:
        self.steps = 0
        self._patience = patience
        self._first: list[float] = []
        self._recent: deque[float] = deque(maxlen=max(patience * 3 // 4, 6))
        self._highest = -math.inf

    def add(self, losses: list[float]) -> None:
        """Take the next steps' losses. Those of 0 had nothing to count."""
        real = [loss for loss in losses if loss and math.isfinite(loss)]
        self.steps += len(real)
        self._first += islice(real, _FIRST - len(self._first))
        self._recent += real
        self._highest = max([self._highest, *real])

    @property
    def start(self) -> float:
        """The very first loss."""
        return self._first[0]

    @property
    def level(self) -> float:
        """The latest steps' mean."""
        return float(self._parts(3)[-1].mean())

    @property
    def mean(self) -> float:
        """That of all recent steps."""
        return float(np.mean(self._recent))

    def is_below(self, level: float) -> bool:
        """Say whether the latest steps are, beyond their noise."""
        return _is_above(np.array([level]), self._parts(3)[-1])

    @property
    def is_positive(self) -> bool:
        """Whether all recent ones are, as a distance to a target is and a policy's gain is not."""
        return min(self._recent) > 0

    @property
    def has_blown_up(self) -> bool:
        """Whether it has been far above its start."""
        return self._highest > 3 * abs(self.start) and self._highest > self.start

    def fails_to_fall(self, *, sees_rows_again: bool) -> bool:
        """Say whether it has stood still or risen. Rows that return are memorised a little."""
        if self.steps < max(self._patience, 6):
            return False
        # Coming back from above the start is no progress.
        if self.level > (0.8 * self.start if self.has_blown_up else max(self._first)):
            return True
        earlier, later = self._parts(2)
        is_slight = earlier.mean() - later.mean() < 0.02 * abs(later.mean())
        return not _is_above(earlier, later) or (sees_rows_again and is_slight)

    @property
    def rises(self) -> bool:
        """Whether it is well above its start, and each third of the latest steps above the last."""
        first, second, third = (np.arcsinh(part / abs(self.start)) for part in self._parts(3))
        is_high = self.level > max(self._first) + abs(self.start)
        return is_high and _is_above(second, first) and _is_above(third, second)

    def _parts(self, count: int) -> list[NDArray[np.float64]]:
        return np.array_split(np.array(self._recent), min(count, len(self._recent)))


def _is_above(higher: NDArray[np.float64], lower: NDArray[np.float64]) -> bool:
    """Compare the means, by three standard errors."""
    error = math.sqrt(higher.var() / len(higher) + lower.var() / len(lower))
    return bool(higher.mean() - lower.mean() > 3 * error)


@dataclass(frozen=True)
class Case:
    """What is known before the experiments.

    Attributes:
        heads: Where the last layers run, if the loss sets their output against targets.
        doubts: Signs that were not certain by themselves.
        first_weights: ``None`` if they were too large to keep.
        rate: The highest learning rate so far.
    """

    course: Course
    batches: list[MicroBatch]
    heads: set[Site]
    doubts: list[Sign]
    first_weights: Snapshot | None
    rate: float | None


@dataclass(frozen=True)
class Verdict:
    """A finding, if the model is no better than a constant answer, whose score ``chance`` is."""

    finding: Finding | None = None
    chance: float | None = None


def examine(case: Case, trainer: Trainer) -> Verdict:
    """Run the experiments on a loss that fails to fall."""
    course = case.course
    where = f"{course.level:.4g} after {course.steps} steps"
    rise = f"The loss keeps rising: from {course.start:.4g} to {where}"
    if not case.heads or not case.batches or not course.is_positive:
        # A loss of another kind may well rise a little, as its parts are reweighted.
        explodes = course.rises and course.level > 10 * abs(course.start)
        return Verdict(worded("rising_loss", rise, None, "unknown") if explodes else None)
    try:
        with rerunning(trainer) as rerun:
            probes = Probes(rerun, trainer, case.batches, case.heads)
            for batches in (case.batches[:1], case.batches):  # most runs are cleared by the first
                own, chance = probes.score(batches), probes.constant_score(batches)
                if not own > (0.95 if batches is case.batches else 0.5) * chance:
                    return Verdict(chance=chance)
            headline = rise if course.rises else f"The loss stays at {where}"
            headline += f". On {len(batches)} batches it is {own:.4g}, "
            headline += f"and a constant answer scores {chance:.4g}"
            is_unstable = course.rises or course.has_blown_up or own > 1.2 * chance
            kind: Kind = "rising_loss" if course.rises else "stalled_loss"
            return Verdict(
                worded(kind, headline, *_cause(case, probes, trainer, is_unstable)), chance
            )
    except Exception:
        logger.debug("Could not run the experiments.", exc_info=True)
        return Verdict()


@dataclass(frozen=True)
class Fit:
    """How training on one batch went, from the run's first weights.

    Attributes:
        fits: Whether that batch's loss fell to half of a constant answer's.
        carries_over: Whether other batches gained too, so that labels follow from inputs.
    """

    rate: float
    loss: float
    fits: bool
    carries_over: bool


class Probes:
    """The experiments.

    Args:
        rerun: A running one.
        trainer: Its Trainer.
        batches: Some of the run's.
        heads: Where the model's last layers run.
    """

    def __init__(
        self, rerun: Rerun, trainer: Trainer, batches: list[MicroBatch], heads: set[Site]
    ) -> None:
        self._rerun, self._trainer = rerun, trainer
        self._batches, self._heads = batches, heads
        self._scores: dict[tuple[object, ...], float] = {}

    def score(self, batches: list[MicroBatch]) -> float:
        """Return the model's own loss."""
        return mean(self._rerun.run(m.batch, m.index, m.random).loss for m in batches)

    def constant_score(self, batches: list[MicroBatch]) -> float:
        """Return the loss if the last layers gave every row their average, or else zeros."""
        scores = [
            mean(self._with_heads(how, micro) for micro in batches) for how in (_average, _zero)
        ]
        return min((score for score in scores if not math.isnan(score)), default=math.nan)

    def _with_heads(self, how: Callable[[Tensor, Operation], Tensor], micro: MicroBatch) -> float:
        def rewrite(operation: Operation, result: Any) -> Any:
            is_head = operation.site in self._heads and operation.from_batch
            return map_tensors(lambda tensor: how(tensor, operation), result) if is_head else result

        if (
            key := (how, micro.index, id(micro.random), count_rows(micro.batch))
        ) not in self._scores:
            self._scores[key] = traced_run(micro, self._rerun, self._trainer, rewrite)[0].loss
        return self._scores[key]

    def first_mixing(self) -> Site | None:
        """Change one row, and return the first operation at which others change too."""
        micro = self._batches[0]
        count = count_rows(micro.batch) or 0
        shapes = {size for op, _ in self._outputs(micro, micro.batch)[0] for size in op.shape or ()}
        for size in (*(n for n in _ODD_SIZES if n < count and n not in shapes), count):
            with suppress(Exception):  # a step may well refuse a batch of another size
                return self._mixing_among(micro, size) if size > 3 else None
        return None

    def _mixing_among(self, micro: MicroBatch, size: int) -> Site | None:
        rows = list(range(size))
        # The last run shows what differs anyway. Row 1 is neither first nor last to an RNN.
        orders = rows, [0, 0, *rows[2:]], rows
        (first, before), (second, _), (third, _) = (
            self._outputs(micro, take_rows(micro.batch, order)) for order in orders
        )
        for (operation, one), (other, two), (_, three) in zip(first, second, third, strict=False):
            if operation.site != other.site or one.shape != two.shape:
                return None
            changed = ~one.isclose(two, 1e-4, 1e-6, True) & one.isclose(three, 1e-5, 1e-7, True)
            axes = [axis for axis, length in enumerate(one.shape) if length == size]
            spread = (changed.movedim(axis, 0).reshape(size, -1).any(1).sum() > 1 for axis in axes)
            if axes and all(spread) and (operation in before or "softmax" in operation.name):
                return None if "batch_norm" in operation.name else operation.site
        return None

    def _outputs(
        self, micro: MicroBatch, batch: Any
    ) -> tuple[list[tuple[Operation, Tensor]], set[Operation]]:
        """Return the operations' results, and the operations up to the last layers."""
        outputs: list[tuple[Operation, Tensor]] = []
        room = _MOST_BYTES_COMPARED // 3

        def keep(operation: Operation, result: Any) -> Any:
            nonlocal room
            tensor = result[0] if isinstance(result, tuple) and result else result
            if (
                isinstance(tensor, Tensor)
                and operation.from_batch
                and (room := room - tensor.nbytes) > 0
            ):
                outputs.append((operation, tensor.detach().to("cpu", torch.float32, copy=True)))
            return result

        def prepare() -> None:
            for module in self._trainer.lightning_module.modules():
                if getattr(module, "running_mean", None) is not None:
                    module.eval()  # batch norm is meant to mix rows

        one = MicroBatch(micro.index, batch, micro.random)
        tracker = traced_run(one, self._rerun, self._trainer, keep, prepare)[1].tracker
        heads = (head for loss, _ in tracker.losses for head in Anatomy(loss.operation).heads)
        return outputs, {operation for head in heads for operation in ancestors(head)}

    def fit(self, first_weights: Snapshot, rate: float, like: Optimizer | None) -> Fit:
        """Train on one batch at this rate, with an optimizer ``like`` the run's, or with Adam."""
        # The hardest, as a batch with none of a rare class leaves nothing to fit.
        micro, *others = sorted(self._batches, key=lambda one: -self.constant_score([one]))
        few = list(range(min(count_rows(micro.batch) or 0, _ROWS_TO_FIT)))
        with suppress(Exception):
            smaller = MicroBatch(micro.index, take_rows(micro.batch, few), micro.random)
            share = self.constant_score([smaller]) / self.constant_score([micro]) if few else 0
            micro = smaller if share > 0.4 else micro
        constant, others_constant = (
            self.constant_score([micro]),
            self.constant_score(others or [micro]),
        )
        self._rerun.reset()
        first_weights.restore()
        learning = [p for p in self._rerun.parameters if p.requires_grad]
        optimizer = torch.optim.Adam(learning, rate) if like is None else _afresh(like, rate)
        losses, elsewhere = [], [math.inf]
        for step in range(1, STEPS_TO_FIT + 1):
            losses.append(self._step(micro))
            if not math.isfinite(losses[-1]):
                break
            if clip := self._trainer.gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(learning, clip)
            optimizer.step()
            if others and step % 40 == 20:
                elsewhere.append(mean(map(self._step, others)))
        loss = mean(losses[-10:])
        return Fit(rate, loss, loss < constant / 2, min(elsewhere) < 0.9 * others_constant)

    def _step(self, micro: MicroBatch) -> float:
        # With new random numbers each time, or the model would tell the rows by their dropout.
        return self._rerun.step(copy_of(micro.batch), micro.index, None).loss


def _cause(
    case: Case, probes: Probes, trainer: Trainer, is_unstable: bool
) -> tuple[str | None, str, Site | None]:
    """Return the evidence, the key of the advice, and the line."""
    if case.doubts:
        return case.doubts[0].evidence, case.doubts[0].fix, case.doubts[0].site
    if site := probes.first_mixing():
        return (
            f"a batch's rows affect each other, first at `{site.operation}` {place(site)}",
            "mixing",
            site,
        )
    if case.first_weights is None or not case.rate:
        return None, "unknown", None
    optimizer, weights, rate = trainer.optimizers[0], case.first_weights, case.rate
    try:
        own = probes.fit(weights, rate, optimizer)
    except Exception:  # an optimizer that cannot be created again
        return None, "unknown", None
    batch = f"one batch in {STEPS_TO_FIT} steps"
    if own.fits and not is_unstable:
        fix = "noise" if own.carries_over else "labels"
        gain = "and other batches improve too" if own.carries_over else "but no other one improves"
        evidence = f"from its initial weights the model fits {batch} at this learning rate"
        return f"{evidence}, {gain}", fix, None
    if probes.fit(weights, rate / 30, optimizer).fits:
        why = "the run is unstable" if own.fits else "it does not"
        return (
            f"the model fits {batch} at a learning rate of {rate / 30:.2g}, "
            f"and at {rate:.2g} {why}",
            "high_rate",
            None,
        )
    usual = probes.fit(weights, _USUAL_RATE, None)
    if not usual.fits and not own.fits:
        return (
            f"the model cannot even fit {batch}, at this learning rate, a lower one, or with Adam",
            "architecture",
            None,
        )
    evidence = f"the model fits {batch} with Adam at {_USUAL_RATE}"
    is_like_usual = (
        _USUAL_RATE / 10 <= rate <= 3 * _USUAL_RATE and "Adam" in type(optimizer).__name__
    )
    if is_like_usual and (is_unstable or usual.carries_over):
        return (
            f"{evidence}, but not with this optimizer at a similar learning rate",
            "settings",
            None,
        )
    if is_unstable:
        return f"{evidence}, and this run, at {rate:.2g}, is unstable", "high_rate", None
    if usual.carries_over or rate < _USUAL_RATE / 1000:  # at which no labels could be learned
        return f"{evidence}, but not with this optimizer at {rate:.2g}", "low_rate", None
    return f"{evidence}, but no other one improves, and not at {rate:.2g}", "labels_or_rate", None


def _average(output: Tensor, layer: Operation) -> Tensor:
    if output.ndim < 2 or not output.is_floating_point():
        return output.mean().expand_as(output).clone() if output.is_floating_point() else output
    features = 1 if "conv" in layer.name or "batch_norm" in layer.name else output.ndim - 1
    dims = [dim for dim in range(output.ndim) if dim != features]
    return output.mean(dims, keepdim=True).expand_as(output).contiguous()


def _zero(output: Tensor, layer: Operation) -> Tensor:
    return output.nan_to_num() * 0 if output.is_floating_point() else output


def _afresh(optimizer: Optimizer, rate: float) -> Optimizer:
    """Return one with the same settings and no state, whose highest rate is ``rate``."""
    made, highest = copy.copy(optimizer), max(float(g["lr"]) for g in optimizer.param_groups)
    made.state = defaultdict(dict)
    made.param_groups = [
        group | {"lr": rate * (float(group["lr"]) / highest if highest else 1)}
        for group in optimizer.param_groups
    ]
    return made
