"""Scale each micro-batch's loss so that a window's gradient is that of one large batch."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import LBFGS

from lightning_ext._core import InputError, multiply_all
from lightning_ext._lightning._private import closes_window, position_in_window
from lightning_ext._lightning._strategies import can_rescale_gradients
from lightning_ext.losses import LossTerms, at_least_float32


class Normaliser:
    """Divides by a count that is not known until the window's last micro-batch.

    The gradients so far are always those of the total so far over a *divisor*: the count so far,
    over all ranks, extrapolated to the whole window. When a micro-batch changes the divisor, they
    are rescaled. So they stay the size of a plain mean's, which half precision needs, and the last
    divisor is the true count. All ranks use the same one, because FSDP2 mixes their gradients after
    every micro-batch.

    Attributes:
        window: ``[total, count]`` of the current window so far, over all ranks.
    """

    window: Tensor

    def __init__(self) -> None:
        self._divisor: Tensor | None = None

    def factor(self, terms: LossTerms, trainer: Trainer) -> Tensor:
        """Return what to multiply this micro-batch's total by, and rescale the earlier ones."""
        size, position = trainer.accumulate_grad_batches, position_in_window(trainer)
        dtype = at_least_float32(terms.total.dtype)
        sums = torch.stack([terms.total.detach().to(dtype), terms.count.detach().to(dtype)])
        if trainer.world_size > 1:
            sums = trainer.strategy.reduce(sums, reduce_op="sum")

        previous = self._divisor if position else None
        self.window = sums if previous is None else self.window + sums
        closes = closes_window(trainer)
        if size > 1 and not can_rescale_gradients(trainer):
            divisor = sums[1] * size
        else:
            divisor = self.window[1] if closes else self.window[1] * (size / (position + 1))
        divisor = divisor.where(divisor > 0, 1)  # nothing has counted, so the gradients are zero
        if previous is not None and can_rescale_gradients(trainer):
            _scale_gradients(trainer, previous / divisor)
        self._divisor = None if closes else divisor

        # Lightning divides by the window's size, and the strategy averages over the ranks.
        return size * trainer.world_size / divisor


def check_exactness(trainer: Trainer) -> None:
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


@torch.no_grad()
def _scale_gradients(trainer: Trainer, factor: Tensor) -> None:
    # Under FSDP2 only the optimizer's parameters, not the module's, are the ones with gradients.
    by_device: dict[torch.device, list[Tensor]] = {}
    for group in trainer.optimizers[0].param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                shard = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                by_device.setdefault(shard.device, []).append(shard)
    for device, gradients in by_device.items():
        multiply_all(gradients, factor.to(device))
