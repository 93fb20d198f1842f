"""What the guard keeps of the running accumulation window, to judge it, undo it or run it again."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import (
    RandomState,
    Snapshot,
    copy_within,
    norms,
    send,
    squared_norm,
)
from lightning_ext._diagnosis import MicroBatch
from lightning_ext._lightning import sum_over_ranks, unit_loss_scale
from lightning_ext.stats import is_sharded, own_part

_MOST_BYTES_KEPT = 2**29
_MOST_BATCHES_KEPT = 1024  # a module that optimizes by hand may never step


class Reading(NamedTuple):
    """An optimizer step's loss and gradient norm, over all ranks and free of the loss scale."""

    loss: float
    norm: float
    buffers: float  # the norm of those that were finite
    size: float  # of its batches, in bytes
    scale: float | None


class GuardedWindow:
    """The micro-batches since the last optimizer step, and the state before them.

    Attributes:
        batches: Copies, as a step may change its batch and a loader may refill it.
        random: The state before the latest of them.
    """

    def __init__(
        self,
        trainer: Trainer,
        buffers: Snapshot,
        sound: Callable[[], list[Tensor]],
        random: RandomState,
    ) -> None:
        self.batches: list[MicroBatch] = []
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self.random = random
        self._bytes, self._sound = 0, sound
        self._unjudged: list[Tensor] = []
        self._snapshots = [buffers]
        buffers.retake()

    def add_batch(self, batch: Any, index: int) -> None:
        """Take a micro-batch that is about to run."""
        kept, size = copy_within(batch, _MOST_BYTES_KEPT - self._bytes)
        self._bytes += size
        self.random = RandomState.now(self._device, like=self.random)
        self.batches.append(MicroBatch(index, kept, self.random))
        del self.batches[1:-_MOST_BATCHES_KEPT]

    def add_loss(self, loss: Tensor) -> None:
        """Take what is about to be given to backward."""
        total = loss.detach().sum(dtype=torch.float32)
        self.batches[-1].losses.append(total)
        self._unjudged.append(total)
        del self._unjudged[:-_MOST_BATCHES_KEPT]

    def read(self, optimizer: Optimizer) -> Reading:
        """Measure the step that ``optimizer`` is about to take, with one device sync."""
        device, ranks = self._device, self._trainer.world_size
        losses, self._unjudged = [loss.to(device) for loss in self._unjudged], []
        scale = unit_loss_scale(self._trainer)
        if ranks == 1:  # where the host can add up, with fewer launches
            parts = [losses, norms(_gradients(optimizer), device), norms(self._sound(), device), []]
        else:
            size = send(torch.tensor(self._bytes, dtype=torch.float32), device)
            own = (
                sum(losses, 0 * size),
                self.squares(optimizer),
                squared_norm(self._sound(), device),
                size,
            )
            loss, squares, buffers, size = sum_over_ranks(torch.stack(own), self._trainer)
            parts = [[loss / ranks], [squares.sqrt()], [buffers.sqrt()], [size]]
        parts.append([] if scale is None else [scale])
        values = [value for part in parts for value in part]
        read = iter(torch.stack(values).tolist() if values else ())
        terms, gradients, sound, sizes, scales = (list(islice(read, len(part))) for part in parts)
        factor = math.prod(scales)
        return Reading(
            loss=sum(terms) / factor,
            norm=_norm(gradients) / factor,
            buffers=_norm(sound),
            size=sum(sizes) or self._bytes,
            scale=factor if scales else None,
        )

    def squares(self, optimizer: Optimizer) -> Tensor:
        """Return this rank's share of the squared norm of an optimizer's gradients."""
        gradients = _gradients(optimizer)
        if self._trainer.world_size == 1:
            return squared_norm(gradients, self._device)
        copies = squared_norm([g for g in gradients if not is_sharded(g)], self._device)
        shards = squared_norm([own_part(g) for g in gradients if is_sharded(g)], self._device)
        return copies / self._trainer.world_size + shards

    def is_doomed(self) -> bool:
        """Say whether a loss or a buffer of this rank is not finite. It syncs with the device."""
        values = [*self._unjudged, squared_norm(self._sound(), self._device)]
        return not all(value.isfinite() for value in values)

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


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    found = (p.grad for group in optimizer.param_groups for p in group["params"])
    return [gradient for gradient in found if gradient is not None]


def _norm(parts: list[float]) -> float:
    return math.sqrt(sum(part * part for part in parts))
