"""What the guard keeps of the running accumulation window, to judge it, undo it or run it again."""

import math
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import RandomState, Snapshot, copy_of, fields_of, send, squared_norm
from lightning_ext._diagnosis import MicroBatch
from lightning_ext._lightning import sum_over_ranks, unit_loss_scale
from lightning_ext.stats import is_sharded, own_part

_MOST_BYTES_KEPT = 2**29
_MOST_BATCHES_KEPT = 1024  # a module that optimizes by hand may never step


class Reading(NamedTuple):
    """An optimizer step's loss and gradient norm, over all ranks and free of the loss scale."""

    loss: float
    norm: float
    size: float  # of its batches, in bytes
    scale: float | None


class GuardedWindow:
    """The micro-batches since the last optimizer step, and the state before them.

    Attributes:
        batches: Copies, as a step may change its batch and a loader may refill it.
    """

    def __init__(self, trainer: Trainer, buffers: Snapshot) -> None:
        self.batches: list[MicroBatch] = []
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self._bytes = 0
        self._unjudged: list[Tensor] = []
        self._snapshots = [buffers]
        buffers.retake()

    def add_batch(self, batch: Any, index: int) -> None:
        """Take a micro-batch that is about to run."""
        self._bytes += sum(getattr(field, "nbytes", 0) for field in _dense_fields(batch))
        kept = copy_of(batch) if self._bytes <= _MOST_BYTES_KEPT else None
        self.batches.append(MicroBatch(index, kept, RandomState.now(self._device)))
        del self.batches[1:-_MOST_BATCHES_KEPT]

    def add_loss(self, loss: Tensor) -> None:
        """Take what is about to be given to backward."""
        total = loss.detach().sum(dtype=torch.float32)
        self.batches[-1].losses.append(total)
        self._unjudged.append(total)
        del self._unjudged[:-_MOST_BATCHES_KEPT]

    def read(self, optimizer: Optimizer) -> Reading:
        """Measure the step that ``optimizer`` is about to take, with one wait for the device."""
        losses, self._unjudged = [loss.to(self._device) for loss in self._unjudged], []
        squares, scale = self.squares(optimizer), unit_loss_scale(self._trainer)
        values = [squares, sum(losses[1:], losses[0]) if losses else torch.zeros_like(squares)]
        if (ranks := self._trainer.world_size) > 1:
            values.append(send(torch.tensor(float(self._bytes), dtype=squares.dtype), self._device))
            values = list(sum_over_ranks(torch.stack(values), self._trainer))
        total_squares, loss, *rest = torch.stack(
            values if scale is None else [*values, scale]
        ).tolist()
        factor = 1.0 if scale is None else rest.pop()
        size = rest.pop() if rest else self._bytes
        return Reading(
            loss / ranks / factor,
            math.sqrt(total_squares) / factor,
            size,
            None if scale is None else factor,
        )

    def squares(self, optimizer: Optimizer) -> Tensor:
        """Return this rank's share of the squared norm of an optimizer's gradients."""
        gradients = [
            p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None
        ]
        if self._trainer.world_size == 1:
            return squared_norm(gradients, self._device)
        copies = squared_norm([g for g in gradients if not is_sharded(g)], self._device)
        shards = squared_norm([own_part(g) for g in gradients if is_sharded(g)], self._device)
        return copies / self._trainer.world_size + shards

    def is_doomed(self) -> bool:
        """Say whether this rank has had a loss that is not finite. It waits for the device."""
        return not all(loss.isfinite() for loss in self._unjudged)

    def remember(self, optimizer: Optimizer) -> None:
        """Keep an optimizer's weights and state, as a later step of this window may be bad."""
        weights = (group["params"] for group in optimizer.param_groups)
        self._snapshots.append(Snapshot([optimizer.state, *optimizer.state.values(), *weights]))

    def undo(self) -> None:
        """Put back the buffers, and whatever was remembered."""
        for snapshot in reversed(self._snapshots):
            snapshot.restore()

    def rewind_random_state(self) -> None:
        """Give the next window the random numbers that this one had."""
        self.batches[0].random.restore(self._device)


def _dense_fields(batch: Any) -> list[Any]:
    fields = fields_of(batch).values()
    return [f for f in fields if not isinstance(f, Tensor) or f.layout == torch.strided]
