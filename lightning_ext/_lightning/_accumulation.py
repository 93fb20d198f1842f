"""Scale each micro-batch's loss so that a window's gradient is that of one large batch."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import LBFGS

from lightning_ext._core import InputError, multiply_all
from lightning_ext._lightning._private import batch_index, closes_window, position_in_window
from lightning_ext._lightning._strategies import can_rescale_gradients, swaps_parameters
from lightning_ext.losses import LossTerms, at_least_float32


class Window:
    """Divides by a count that is not known until the window's last micro-batch.

    The gradients so far are always those of the total so far over a *divisor*: the count so far,
    over all ranks, extrapolated to the whole window. When a micro-batch changes the divisor, they
    are rescaled. So they stay the size of a plain mean's, which half precision needs, and the last
    divisor is the true count. All ranks use the same one, because FSDP2 mixes their gradients after
    every micro-batch.

    Attributes:
        sums: ``[total, count]`` of the current window so far, over all ranks.
    """

    sums: Tensor

    def __init__(self) -> None:
        self._divisor: Tensor | None = None
        self._count_gradients: dict[Tensor, Tensor] = {}

    def loss(self, terms: LossTerms, penalty: Tensor | None, trainer: Trainer) -> Tensor:
        """Return what a micro-batch gives to ``backward``, and rescale the earlier gradients."""
        size, position = trainer.accumulate_grad_batches, position_in_window(trainer)
        if batch_index(trainer) == 0:  # accumulation may change each epoch
            _check_exactness(trainer)
        dtype = at_least_float32(terms.total.dtype)
        sums = torch.stack([terms.total.detach().to(dtype), terms.count.detach().to(dtype)])
        if trainer.world_size > 1:
            sums = trainer.strategy.reduce(sums, reduce_op="sum")

        previous = self._divisor if position else None
        self.sums = sums if previous is None else self.sums + sums
        closes, rescales = closes_window(trainer), can_rescale_gradients(trainer)
        if size > 1 and not rescales:
            divisor = sums[1] * size
        else:
            divisor = self.sums[1] if closes else self.sums[1] * (size / (position + 1))
        divisor = divisor.where(divisor > 0, 1)  # nothing has counted, so the gradients are zero
        if previous is not None and rescales:
            _scale_gradients(trainer, previous / divisor)
        self._divisor = None if closes else divisor

        total = terms.total
        if penalty is not None:  # one on each counted element adds up to one on the mean
            total = total + penalty.to(total.dtype) * terms.count.detach()
        if previous is None:
            self._count_gradients = {}
        if terms.count.requires_grad or self._count_gradients:
            total = total + self._through_count(terms.count, trainer)
        # Lightning divides by the window's size, and the strategy averages over the ranks.
        return total * (size * trainer.world_size / divisor)

    def _through_count(self, count: Tensor, trainer: Trainer) -> Tensor | float:
        """Return a zero whose gradient is the quotient rule's second part, for learned weights.

        The gradient of ``total / count`` is that of ``total - mean * count``, over the count. The
        mean is known at the window's end only, so the counts' gradients are kept until then.
        """
        if not closes_window(trainer):
            if swaps_parameters(trainer) or not can_rescale_gradients(trainer):
                raise InputError(
                    "The loss's count requires grad, as with learned weights. With this strategy "
                    "that needs accumulate_grad_batches=1. Or detach the weights."
                )
            if count.requires_grad:
                self._keep_gradients(count, trainer)
            return 0.0
        kept, self._count_gradients = self._count_gradients, {}
        earlier = sum((gradient * p).sum() for p, gradient in kept.items())
        counts: Tensor = count + earlier
        return -LossTerms(*self.sums).mean() * (counts - counts.detach())

    def _keep_gradients(self, count: Tensor, trainer: Trainer) -> None:
        parameters = [p for p in _optimized(trainer) if p.requires_grad]
        gradients = torch.autograd.grad(count, parameters, retain_graph=True, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                earlier = self._count_gradients.get(parameter)
                self._count_gradients[parameter] = (
                    gradient if earlier is None else earlier + gradient
                )


def _check_exactness(trainer: Trainer) -> None:
    """Refuse, or warn about, the set-ups in which a window cannot be exact."""
    accumulates = trainer.accumulate_grad_batches > 1
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, LBFGS) and (accumulates or trainer.world_size > 1):
            raise InputError(
                "LBFGS evaluates the loss again within a step, so it needs all of the step's rows "
                "in one batch. Use one device and accumulate_grad_batches=1, or another optimizer."
            )
    if accumulates and not can_rescale_gradients(trainer):
        rank_zero_warn(
            f"{type(trainer.strategy).__name__} keeps accumulated gradients to itself, so each "
            "micro-batch has the same weight, whatever its count. For exact training use "
            "accumulate_grad_batches=1, DDP or ModelParallelStrategy."
        )


def _optimized(trainer: Trainer) -> list[Tensor]:
    # Under FSDP2 only the optimizer's parameters, not the module's, are the ones with gradients.
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"]]


@torch.no_grad()
def _scale_gradients(trainer: Trainer, factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for parameter in _optimized(trainer):
        if (gradient := parameter.grad) is not None:
            shard = gradient.to_local() if hasattr(gradient, "to_local") else gradient
            by_device.setdefault(shard.device, []).append(shard)
    for device, gradients in by_device.items():
        multiply_all(gradients, factor.to(device))
