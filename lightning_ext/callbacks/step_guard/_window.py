"""Measure an optimizer step, keep what it takes to undo it, and judge it by the steps before."""

import math
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._compat.hooks import log_undoer
from lightning_ext._compat.lightning import engine_scale, unit_loss_scale
from lightning_ext._compat.sharding import FlatShards, plain_name
from lightning_ext._utils import keys
from lightning_ext._utils.batches import copy_within
from lightning_ext._utils.devices import (
    norms,
    read_numbers,
    send,
    squared_norm,
    total_of,
)
from lightning_ext._utils.state import RandomState, Snapshot
from lightning_ext.callbacks._tracing._rerun import MicroBatch
from lightning_ext.callbacks.step_guard._incident import Fault
from lightning_ext.stats import Gather, is_sharded, own_part

SHARED = 5  # numbers, that each rank adds to a step's sums

_MOST_BYTES_KEPT = 2**29
_MOST_BATCHES_KEPT = 1024  # a module that optimizes by hand may never step

_FIRST_PROBED, _PROBED_EVERY = 16, 17  # batches

_SPIKES_THAT_MAKE_A_LEVEL = 3
_COUNTS = ("skipped", "skipped_in_a_row", "saved", "clipped", "clippable")

# Steps. These and the shares in is_spike are rules of thumb, under which the healthy runs in the
# tests and the examples have no spike.
_RECENT, _FEWEST = 128, 20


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
    """

    def __init__(
        self,
        trainer: Trainer,
        buffers: Snapshot,
        finite: Callable[[], list[Tensor]],
        flat: FlatShards | None,
    ) -> None:
        self.batches: list[MicroBatch] = []
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self._bytes, self._finite_buffers, self._flat = 0, finite, flat
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._unjudged: list[Tensor] = []
        self._snapshots = [buffers]
        self._undo_logs = log_undoer(trainer)
        buffers.retake()

    def add_batch(self, batch: Any, index: int, random: RandomState) -> None:
        """Take a micro-batch that is about to run."""
        kept, size = copy_within(batch, _MOST_BYTES_KEPT - self._bytes)
        self._bytes += size
        self.batches.append(MicroBatch(index, kept, random))
        del self.batches[1:-_MOST_BATCHES_KEPT]

    def add_loss(self, loss: Tensor) -> None:
        """Take what is about to be given to backward."""
        total = total_of(loss, is_private=self._is_automatic)
        self.batches[-1].losses.append(total)
        self._unjudged.append(total)
        del self._unjudged[:-_MOST_BATCHES_KEPT]

    def read(self, optimizer: Optimizer) -> Reading:
        """Measure the step that ``optimizer`` is about to take, on one rank and with one sync."""
        losses, scale = self._take_losses(), unit_loss_scale(self._trainer)
        gradients = norms(_gradients(optimizer), self._device)
        buffers = norms(self._finite_buffers(), self._device)
        values = [*losses, *gradients, *buffers, *([] if scale is None else [scale])]
        read = torch.stack(values).tolist() if values else []  # the host adds up: fewer launches
        factor = None if scale is None else read.pop()
        start, end = len(losses), len(losses) + len(gradients)
        loss, norm = sum(read[:start]) / (factor or 1), math.hypot(*read[start:end]) / (factor or 1)
        return Reading(loss, norm, math.hypot(*read[end:]), self._bytes, factor)

    def share(self, optimizer: Optimizer) -> Tensor:
        """Return the `SHARED` numbers whose sums over the ranks `read_sums` takes."""
        size = send(torch.tensor(self._bytes, dtype=torch.float32), self._device)
        zero, scale = 0 * size, unit_loss_scale(self._trainer)
        squares = self.squares(optimizer), squared_norm(self._finite_buffers(), self._device)
        loss = sum(self._take_losses(), zero)
        return torch.stack([loss, *squares, size, zero if scale is None else scale])

    def read_sums(self, sums: list[float]) -> Reading:
        """Measure a step that is spread over ranks."""
        (loss, squares, buffers, size, scales), ranks = sums, self._trainer.world_size
        factor = scales / ranks or None
        divisor = factor or (self._flat is not None and engine_scale(self._trainer)) or 1
        norm = math.sqrt(squares) / divisor
        return Reading(loss / ranks / (factor or 1), norm, math.sqrt(buffers), size, factor)

    def _take_losses(self) -> list[Tensor]:
        losses, self._unjudged, device = self._unjudged, [], self._device
        return [loss if loss.device == device else loss.to(device) for loss in losses]

    def squares(self, optimizer: Optimizer) -> Tensor:
        """Return this rank's share of the squared norm of an optimizer's gradients."""
        if (flat := self._flat) is not None:
            held = (p for group in flat.optimizer(optimizer).param_groups for p in group["params"])
            shares = [g for p in held if (g := flat.gradient(p)) is not None and g.numel()]
            return squared_norm(shares, self._device)
        gradients = _gradients(optimizer)
        if self._trainer.world_size == 1:
            return squared_norm(gradients, self._device)
        copies = squared_norm([g for g in gradients if not is_sharded(g)], self._device)
        shards = squared_norm([own_part(g) for g in gradients if is_sharded(g)], self._device)
        return copies / self._trainer.world_size + shards

    def is_doomed(self) -> bool:
        """Say whether a loss or a buffer of this rank is not finite. It syncs with the device."""
        values = [*self._unjudged, squared_norm(self._finite_buffers(), self._device)]
        return not all(value.isfinite() for value in values)

    def remember(self, optimizer: Optimizer) -> None:
        """Keep an optimizer's weights and state, as a later step of this window may be bad."""
        weights = (group["params"] for group in optimizer.param_groups)
        self._snapshots.append(Snapshot([optimizer.state, *optimizer.state.values(), *weights]))

    def undo(self) -> None:
        """Put back the buffers, what was logged, and whatever was remembered."""
        self._undo_logs()
        for snapshot in reversed(self._snapshots):
            snapshot.restore()

    def rewind_random_state(self) -> None:
        """Give the next window the random numbers that this one had."""
        self.batches[0].random.restore(self._device)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return [grad for group in groups for p in group["params"] if (grad := p.grad) is not None]


class RandomReader:
    """Python's and NumPy's states are slow to read, so it does that only for steps that draw."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._batches, self._draws = device, 0, False
        self._probe: RandomState | None = None

    def before_batch(self) -> RandomState:
        """Return the state that a batch is about to start from."""
        self._batches += 1
        if self._draws:
            return RandomState.now(self._device)
        if self._batches > _FIRST_PROBED and self._batches % _PROBED_EVERY:
            return RandomState.of_torch(self._device)
        self._probe = RandomState.now(self._device)
        return self._probe

    def after_batch(self) -> None:
        """Learn whether the batch has drawn, if it was one of the few that are probed."""
        if self._probe is not None:
            self._draws, self._probe = self._probe.has_moved_outside_torch(), None


class Tally:
    """It is the same on every rank.

    Attributes:
        clippable: The optimizer steps that clipping was applied to, changed or not.
    """

    def __init__(self) -> None:
        self.load({})

    def load(self, state: dict[str, Any]) -> None:
        """Undo `state`. An empty one starts from scratch."""
        self.skipped, self.skipped_in_a_row, self.saved, self.clipped, self.clippable = (
            state.get(name, 0) for name in _COUNTS
        )
        self._levels: dict[str, Level] = defaultdict(Level)
        self._levels |= {name: Level(stored) for name, stored in state.get("levels", {}).items()}
        self._spikes_in_a_row: dict[int, int] = dict(state.get("spikes_in_a_row", {}))
        self._size: float = state.get("size", 0.0)  # of a usual window: a moving geometric mean
        self._norms: dict[int, float] = {}  # the latest step's, by optimizer
        self._other_norms: dict[int, float] = {}  # the same, on the other side of clipping
        self._unread: list[tuple[int, float, Tensor]] = []

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        levels = {name: level.state() for name, level in self._levels.items()}
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {
            "levels": levels,
            "spikes_in_a_row": dict(self._spikes_in_a_row),
            "size": self._size,
        }

    def judge(self, which: int, reading: Reading, threshold: float) -> Fault | None:
        """Take the step of optimizer number ``which``, and return what is wrong with it."""
        self._norms[which] = reading.norm
        if not math.isfinite(reading.loss):
            return Fault("loss", reading.loss)
        if not math.isfinite(reading.norm):
            return Fault("norm", reading.norm)
        if not math.isfinite(reading.buffers):
            return Fault("buffers", reading.buffers)
        if not reading.norm:  # a batch that is all masked says nothing of the level
            return None
        loss, norm = self._levels[f"loss {which}"], self._levels[f"norm {which}"]
        fault, size = None, self._size or reading.size
        self._size = size * (reading.size / size) ** 0.02 if size and reading.size else size
        if ratio := reading.size / (size or math.inf):
            # A sum grows with its batch, and a small batch's mean varies more.
            threshold *= max(ratio, ratio**-0.5)
        if loss.is_spike(reading.loss, threshold):
            fault = Fault("loss", reading.loss, loss.typical)
        elif norm.is_spike(reading.norm, 2 * threshold):  # which varies more
            fault = Fault("norm", reading.norm, norm.typical)
        in_a_row = self._spikes_in_a_row.get(which, 0) + 1 if fault else 0
        self._spikes_in_a_row[which] = in_a_row
        if in_a_row > _SPIKES_THAT_MAKE_A_LEVEL:  # other data, or more layers that train
            del self._levels[f"loss {which}"], self._levels[f"norm {which}"]
            return None
        if fault is None:
            loss.add(reading.loss)
            norm.add(reading.norm)
        return fault

    def note_clipping(self, which: int, squares: Tensor) -> None:
        """Take this rank's share of a judged step's squared norm on the other side of clipping."""
        self._unread.append((which, self._norms[which], squares))

    def read_clipping(self, gather: Gather) -> None:
        """Bring the counts up to date. It syncs with the device and the other ranks."""
        unread, self._unread = self._unread, []
        if unread:
            ranks = gather(torch.stack([entry[2] for entry in unread]).tolist())
            for (which, norm, _), *shares in zip(unread, *ranks, strict=True):
                self._other_norms[which] = other = math.sqrt(sum(shares))
                self.clippable += math.isfinite(norm + other)
                self.clipped += math.isfinite(norm + other) and not math.isclose(
                    norm, other, rel_tol=1e-4
                )

    def scalars(self, gather: Gather, *, was_applied: bool) -> dict[str, float]:
        """Return what to log on the step that is ending."""
        self.read_clipping(gather)
        scalars: dict[str, float] = {keys.SKIPPED_STEPS: self.skipped}
        if self.clippable:
            scalars[keys.CLIPPED_SHARE] = self.clipped / self.clippable
        if was_applied and self._norms:
            sides = [(norm, self._other_norms.get(i, norm)) for i, norm in self._norms.items()]
            scalars[keys.GRADIENT_NORM] = math.hypot(*map(max, sides))
            if self._other_norms:
                scalars[keys.CLIPPED_NORM] = math.hypot(*map(min, sides))
        return scalars


class Level:
    """The recent values of a loss or a norm, by their quantiles, which outliers do not move."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._recent: deque[float] = deque(state["recent"] if state else ())
        self._sorted = sorted(self._recent)
        self._highest: float | None = state["highest"] if state else None

    def state(self) -> dict[str, Any]:
        """Return what the constructor takes."""
        return {"recent": list(self._recent), "highest": self._highest}

    @property
    def typical(self) -> float:
        """The median."""
        return self._sorted[len(self._sorted) // 2]

    @property
    def _high(self) -> float:
        return self._sorted[len(self._sorted) * 19 // 20]

    def add(self, value: float) -> None:
        """Take a step's value, unless it was a spike."""
        if len(self._recent) == _RECENT:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(value)
        insort(self._sorted, value)
        if len(self._recent) >= _FEWEST:
            high = self._high
            self._highest = high if self._highest is None else max(high, self._highest)

    def is_spike(self, value: float, threshold: float) -> bool:
        """Say whether a value lies ``threshold`` spreads above the median.

        The spread reaches up to the 95th percentile, so batches may differ widely. It is at least
        a fifth of the way back to the highest that this was: once a run has converged, any hard
        batch is many times the median, and does no harm. That allowance is capped, for a run that
        started absurdly high. And the spread is at least a fifth of the median.

        Example:
            >>> level = Level()
            >>> for value in [1.0, 1.1, 0.9] * 10:
            ...     level.add(value)
            >>> level.is_spike(2.0, threshold=10), level.is_spike(4.0, threshold=10)
            (False, True)
        """
        if self._highest is None or len(self._sorted) < _FEWEST:
            return False
        typical = self.typical
        if value - typical <= threshold * abs(typical) / 5:  # as on nearly every step
            return False
        high = self._high
        descent = min((self._highest - typical) / 5, max(20 * abs(high), 1))
        spread = max(high - typical, descent, abs(typical) / 5)
        return spread > 0 and value - typical > threshold * spread


class FiniteWeights:
    """Remembers which of a model's weights and buffers were not finite from the start."""

    def __init__(self, model: nn.Module) -> None:
        self._meant = set(_non_finite(model))

    def broken(self, trainer: Trainer, gather: Gather) -> str | None:
        """Return the name of one that has become so since, on any rank."""
        own = [name for name in _non_finite(trainer.lightning_module) if name not in self._meant]
        return next((plain_name(name) for rank in gather(own) for name in rank), None)


def _non_finite(model: nn.Module) -> list[str]:
    """Name the weights that hold NaN or inf, and the buffers that hold NaN: inf may be a mask."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    ranges = {}
    for name, tensor in (*weights.items(), *model.named_buffers()):
        tensor = getattr(tensor, "ds_tensor", tensor)  # a rank's part, under ZeRO 3
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.itemsize < 2:
            continue
        if tensor.is_floating_point() and (values := own_part(tensor.detach())).numel():
            ranges[name] = values.aminmax()
    ends = read_numbers([end for pair in ranges.values() for end in pair])
    return [
        name
        for name, low, high in zip(ranges, ends[::2], ends[1::2], strict=True)
        if math.isnan(low) or (name in weights and math.isinf(max(-low, high)))
    ]
