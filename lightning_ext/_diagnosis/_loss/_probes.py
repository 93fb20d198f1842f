"""Experiments on a model whose loss does not fall. They run in a rehearsal, which undoes them."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import Snapshot, copy_of, count_rows, map_tensors, take_rows
from lightning_ext._diagnosis._loss._anatomy import Anatomy, ancestors
from lightning_ext._diagnosis._tracing._graph import Operation
from lightning_ext._diagnosis._tracing._reruns import MicroBatch, traced_run
from lightning_ext._diagnosis._tracing._sites import Site
from lightning_ext._lightning import Rehearsal

# These, and the shares by which this package judges a loss, are rules of thumb. The tests hold them
# to finding each planted fault and to reporting nothing on each healthy model.
STEPS_TO_FIT = 100
_ROWS_TO_FIT = 16
_MOST_BYTES_COMPARED = 2**28
_ODD_SIZES = (7, 11, 13, 5)  # so that no other dimension is taken for the rows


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
        rehearsal: A running one.
        trainer: Its Trainer.
        batches: Some of the run's.
        heads: Where the model's last layers run.
    """

    def __init__(
        self, rehearsal: Rehearsal, trainer: Trainer, batches: list[MicroBatch], heads: set[Site]
    ) -> None:
        self._rehearsal, self._trainer = rehearsal, trainer
        self._batches, self._heads = batches, heads
        self._scores: dict[tuple[object, ...], float] = {}

    def score(self, batches: list[MicroBatch]) -> float:
        """Return the model's own loss."""
        return mean(self._rehearsal.run(m.batch, m.index, m.random).loss for m in batches)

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
            self._scores[key] = traced_run(micro, self._rehearsal, self._trainer, rewrite)[0].loss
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
        tracker = traced_run(one, self._rehearsal, self._trainer, keep, prepare)[1].tracker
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
        self._rehearsal.reset()
        first_weights.restore()
        learning = [p for p in self._rehearsal.parameters if p.requires_grad]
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
        return self._rehearsal.step(copy_of(micro.batch), micro.index, None).loss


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
