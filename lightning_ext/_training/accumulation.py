"""Scale each micro-batch's loss so that a window's gradient is that of one large batch."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import LBFGS

from lightning_ext._compat.lightning import (
    batch_index,
    can_rescale_gradients,
    closes_window,
    ends_epoch,
    gradient_divisor,
    is_logging_step,
    position_in_window,
    swaps_parameters,
)
from lightning_ext._compat.look_ahead import can_read_ahead, rest_of_window
from lightning_ext._compat.loop import batches_if_short
from lightning_ext._compat.torch import multiply_all
from lightning_ext._training.ranks import sum_over_ranks
from lightning_ext._utils import keys
from lightning_ext._utils.devices import send
from lightning_ext._utils.errors import InputError
from lightning_ext.losses import LossTerms, at_least_float32

Counter = Callable[[Any], Sequence[Tensor | float] | None]
"""Returns each loss's count for a batch, as the loader gives it, or ``None`` if unknown."""


class Window:
    """Knows each loss's count over a whole accumulation window and all ranks, from its start.

    Attributes:
        counts: ``[losses]``, or ``None`` between windows and in one that was not counted.
    """

    def __init__(self) -> None:
        self.counts: Tensor | None = None

    def count(self, first: Tensor, counter: Counter, trainer: Trainer) -> list[Sequence[Any]]:
        """Add the later batches' counts to the running one's, with one all-reduce. Return them."""
        later = [counter(batch) or [0] * len(first) for batch in rest_of_window(trainer)]
        local = first
        if later:
            sums = (torch.as_tensor(sum(c), dtype=first.dtype) for c in zip(*later, strict=True))
            local = first + torch.stack([send(count, first.device) for count in sums])
        self.counts = sum_over_ranks(local, trainer)
        return later

    @staticmethod
    def factors(divisors: Tensor, trainer: Trainer) -> Tensor:
        """Return what to multiply totals by, so that the step's gradient is theirs over these."""
        return gradient_divisor(trainer) / _nonzero(divisors)

    def state(self, trainer: Trainer) -> dict[str, Any]:
        """Return this rank's part of an open window, for a checkpoint."""
        return {"counts": self.counts}

    def load_state(self, state: dict[str, Any], trainer: Trainer) -> None:
        """Undo `state`."""
        self.counts = state["counts"]


class TermsWindow(Window):
    """A window of `LossTerms`, which show in the end whether the counts were right.

    A single loss does not need them to be. Its gradients so far are always those of the total so
    far over a *divisor*, and are rescaled when that changes. So the last divisor can be the true
    count. If the count depends on the output, an earlier divisor is the count so far, extrapolated
    to the whole window, which keeps the gradients at the size that half precision needs. All ranks
    use the same one, because FSDP2 mixes their gradients after every micro-batch.

    Attributes:
        sums: ``[losses, 3]``: the totals, counts and unmasked elements of the window that has just
            closed, over all ranks.
    """

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._local: Tensor | None = None  # this rank's sums, while a window is open
        self._divisors: Tensor | None = None
        self._count_gradients: dict[int, dict[Tensor, Tensor]] = {}  # by loss and parameter
        self._miscounted: Tensor | None = None  # since this was last read
        self._is_countable = True

    def foresee(self, counter: Counter, trainer: Trainer, batch: Any) -> bool:
        """Say whether a window's batches can be counted ahead, which its first one shows."""
        if trainer.accumulate_grad_batches == 1:
            return False
        if self._local is None:
            self._is_countable = counter(batch) is not None
        return self._is_countable

    def add(
        self,
        terms: Sequence[LossTerms],
        elements: Sequence[Tensor],
        counter: Counter,
        trainer: Trainer,
    ) -> tuple[list[Tensor], Tensor]:
        """Take a micro-batch, and rescale the earlier gradients if need be.

        Args:
            terms: One for each loss.
            elements: How many elements each is over.
            counter: For the window's later batches.
            trainer: The running one.

        Returns:
            The totals, and the divisors to give to `factors`.
        """
        dtype = at_least_float32(terms[0].total.dtype)
        parts = (
            part for t, n in zip(terms, elements, strict=True) for part in (t.total, t.count, n)
        )
        own = torch.stack([part.detach().to(dtype) for part in parts]).view(-1, 3)
        earlier = self._local if position_in_window(trainer) else None
        if earlier is None:  # also when a resumed window could not be restored
            self._open(own[:, 1], counter, trainer)
        local, closes = own if earlier is None else earlier + own, closes_window(trainer)
        self._local = None if closes else local
        if closes or self.counts is None:
            self.sums = sum_over_ranks(local, trainer)

        previous, divisors = self._divisors, self._choose_divisors(own[:, 1], trainer)
        if previous is not None and divisors is not previous and self._can_rescale(own, trainer):
            _scale_gradients(trainer, (_nonzero(previous) / _nonzero(divisors))[0])
        self._divisors = divisors
        return [self._through_count(i, part, trainer) for i, part in enumerate(terms)], divisors

    def state(self, trainer: Trainer) -> dict[str, Any]:
        kept = self._count_gradients.items()
        return super().state(trainer) | {
            "sums": self._local,
            "divisors": self._divisors,
            "count_gradients": {i: list(map(by.get, optimized(trainer))) for i, by in kept if by},
        }

    def load_state(self, state: dict[str, Any], trainer: Trainer) -> None:
        super().load_state(state, trainer)
        self._local, self._divisors = state.get("sums"), state.get("divisors")
        self._count_gradients = {
            i: {p: g for p, g in zip(optimized(trainer), kept, strict=True) if g is not None}
            for i, kept in state.get("count_gradients", {}).items()
        }

    def _open(self, first: Tensor, counter: Counter, trainer: Trainer) -> None:
        self.counts, self._divisors, self._count_gradients = None, None, {}
        if batch_index(trainer) == 0:  # accumulation may change each epoch
            check_window(trainer)
        if closes_window(trainer):
            return
        if self._is_countable and can_read_ahead(trainer):
            self.count(first, counter, trainer)
        elif len(first) > 1:
            raise InputError(
                "Several losses need their counts before an accumulation window's first backward "
                "pass, but these batches are not of a standard form. Override loss_counts(batch), "
                "or use accumulate_grad_batches=1."
            )
        elif not can_rescale_gradients(trainer):
            raise InputError(
                f"{type(trainer.strategy).__name__} does not expose accumulated gradients, so the "
                "counts must be known from the batches, which are not of a standard form. Override "
                "loss_counts(batch), or use accumulate_grad_batches=1."
            )

    @staticmethod
    def _can_rescale(by_loss: Tensor, trainer: Trainer) -> bool:
        return len(by_loss) == 1 and can_rescale_gradients(trainer)

    def _choose_divisors(self, own: Tensor, trainer: Trainer) -> Tensor:
        size, closes = trainer.accumulate_grad_batches, closes_window(trainer)
        if closes and (self._divisors is None or self._can_rescale(own, trainer)):
            return self.sums[:, 1]
        if self.counts is not None:
            if closes:
                self._check_counts(self.counts, trainer)
            return self.counts
        return self.sums[:, 1] * (size / (position_in_window(trainer) + 1))

    def _check_counts(self, counted: Tensor, trainer: Trainer) -> None:
        """Refuse wrong counts. It syncs with the device, so it looks on a few steps only."""
        wrong = ~counted.isclose(self.sums[:, 1], rtol=2e-5).all()
        is_first = self._miscounted is None
        self._miscounted = wrong if self._miscounted is None else wrong | self._miscounted.to(wrong)
        is_last = ends_epoch(trainer) or trainer.global_step + 1 == trainer.max_steps
        if (is_first or is_last or is_logging_step(trainer)) and self._miscounted:
            self._miscounted = None
            raise InputError(
                "The losses' counts are not those that loss_counts(batch) gave for the batches as "
                "the loader made them, so accumulation is not exact. If a hook or an override "
                "changes which targets are masked, override loss_counts too, or use "
                "accumulate_grad_batches=1. One-hot targets are recognized only if they are floats."
            )

    def _through_count(self, index: int, terms: LossTerms, trainer: Trainer) -> Tensor:
        """Return the total, with the quotient rule's second part if the count has a gradient.

        The gradient of ``total / count`` is that of ``total - mean * count``, over the count. The
        mean is known at the window's end only, so the counts' gradients are kept until then.
        """
        kept = self._count_gradients.setdefault(index, {})
        if not terms.count.requires_grad and not kept:
            return terms.total
        if closes_window(trainer):
            del self._count_gradients[index]
            counts: Tensor = terms.count + sum((gradient * p).sum() for p, gradient in kept.items())
            mean = LossTerms(self.sums[index, 0], self.sums[index, 1]).mean()
            return terms.total - mean * (counts - counts.detach())
        if swaps_parameters(trainer) or not can_rescale_gradients(trainer):
            raise InputError(
                "The loss's count requires grad, as with learned weights. With this strategy that "
                "needs accumulate_grad_batches=1. Or detach the weights."
            )
        if terms.count.requires_grad:
            learning = [p for p in optimized(trainer) if p.requires_grad]
            found = torch.autograd.grad(terms.count, learning, retain_graph=True, allow_unused=True)
            for p, gradient in zip(learning, found, strict=True):
                if gradient is not None:
                    kept[p] = kept.get(p, 0) + gradient
        return terms.total


def check_window(trainer: Trainer) -> None:
    """Refuse the set-ups in which a window cannot be exact."""
    size = trainer.accumulate_grad_batches
    if size * trainer.world_size > 1 and any(isinstance(o, LBFGS) for o in trainer.optimizers):
        raise InputError(
            "LBFGS evaluates the loss again within a step, so it needs all of the step's rows "
            "in one batch. Use one device and accumulate_grad_batches=1, or another optimizer."
        )
    if trainer.strategy.handles_gradient_accumulation and trainer.num_training_batches % size > 0:
        raise InputError(
            f"{type(trainer.strategy).__name__} lets an accumulation window run on into the next "
            f"epoch, which is not exact. Make an epoch's batches a multiple of {size}, with "
            "limit_train_batches."
        )


def check_epoch_was_whole(trainer: Trainer) -> None:
    """Refuse a loader that has ended before its length, if Lightning was left waiting for more."""
    if (given := batches_if_short(trainer)) is None:
        return
    stated, period = trainer.num_training_batches, trainer.val_check_batch or math.inf
    validates = trainer.enable_validation and trainer.check_val_every_n_epoch
    if given % trainer.accumulate_grad_batches:
        lost = "the epoch's last step"
    elif validates and sum(trainer.num_val_batches or [1]) and given // period < stated // period:
        lost = "validation"
    else:
        return
    raise InputError(
        f"The training loader gave {given} batches, but its length is {stated}, so Lightning would "
        f"leave out {lost}. Correct the data set's __len__, or remove it."
    )


def _nonzero(divisors: Tensor) -> Tensor:
    return divisors.where(divisors > 0, 1)  # where all is masked, the gradients are zero


def optimized(trainer: Trainer) -> list[Tensor]:
    """Return the optimizer's parameters. Under FSDP2 they, not the module's, have the gradients."""
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"]]


@torch.no_grad()
def _scale_gradients(trainer: Trainer, factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for parameter in optimized(trainer):
        if (gradient := parameter.grad) is not None:
            shard = gradient.to_local() if hasattr(gradient, "to_local") else gradient
            by_device.setdefault(shard.device, []).append(shard)
    for device, gradients in by_device.items():
        multiply_all(gradients, factor.to(device))


class Throughput:
    """Unmasked elements per second, over all ranks, since the last read, without validation."""

    def __init__(self) -> None:
        self._elements: Tensor | float = 0.0
        self._seconds = 0.0
        self._since: float | None = None

    def restart(self) -> None:
        """Forget everything, and start the clock."""
        self._elements, self._seconds, self._since = 0.0, 0.0, time.perf_counter()

    def pause(self) -> None:
        """Stop the clock."""
        if self._since is not None:
            self._seconds, self._since = self._seconds + time.perf_counter() - self._since, None

    def resume(self) -> None:
        """Start it again."""
        self._since = time.perf_counter()

    def add(self, elements: Tensor) -> None:
        """Add a window's elements, for each loss, without reading them."""
        self._elements = self._elements + elements

    def read(self) -> dict[str, float]:
        """Return the scalar to log, and start again."""
        # Before the clock stops, because reading syncs with the device.
        elements = float(torch.as_tensor(self._elements).sum())
        self.pause()
        seconds = self._seconds
        self.restart()
        return {keys.THROUGHPUT: elements / seconds} if seconds else {}
