"""What each strategy and precision plugin lets other code see and do."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ext._core import is_compiled
from lightning_ext._lightning._private import unscales_in_step

# These keep each rank's share of the parameters in flat buffers that do not say whose values
# they are.
_FLATTENING = {"FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}


def hides_parameters(trainer: Trainer) -> bool:
    """Say whether the strategy keeps whole parameters out of a callback's reach."""
    return _is_any_of(trainer, _FLATTENING)


def _is_any_of(trainer: Trainer, names: set[str]) -> bool:
    """Go by name, which also serves a Trainer from ``pytorch_lightning``."""
    return any(kind.__name__ in names for kind in type(trainer.strategy).__mro__)


def hides_gradients(trainer: Trainer) -> bool:
    """Say whether the strategy keeps gradients where a callback cannot read them."""
    return _is_any_of(trainer, {*_FLATTENING, "XLAStrategy"})


def can_rescale_gradients(trainer: Trainer) -> bool:
    """Say whether the gradients of an unfinished accumulation window can be changed in place."""
    known = _is_any_of(trainer, {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"})
    return known and not trainer.strategy.handles_gradient_accumulation


def gradient_divisor(trainer: Trainer) -> int:
    """Return what a micro-batch's gradient is divided by on its way to the optimizer."""
    # Lightning divides by the window's size, and the strategy averages over the ranks.
    size = trainer.accumulate_grad_batches
    engine = size if _is_any_of(trainer, {"DeepSpeedStrategy"}) else 1  # which divides again
    return size * engine * trainer.world_size


def swaps_parameters(trainer: Trainer) -> bool:
    """Say whether the model swaps its parameters for gathered copies while it runs."""
    return _is_any_of(trainer, {"ModelParallelStrategy"})


def why_untraceable(trainer: Trainer) -> str | None:
    """Say why a step's operations cannot be followed, if they cannot."""
    if is_compiled(trainer.lightning_module):
        return "the model is compiled"
    return "the model is sharded" if swaps_parameters(trainer) else None


def forbids_unused_parameters(trainer: Trainer) -> bool:
    """Say whether DDP will raise if a parameter gets no gradient."""
    model = trainer.strategy.model
    return isinstance(model, DistributedDataParallel) and not (
        model.find_unused_parameters or model.static_graph
    )


def unit_loss_scale(trainer: Trainer) -> Tensor | None:
    """Return the ``GradScaler``'s factor on the device, if there is one."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return None
    scale: Tensor = scaler.scale(
        torch.ones((), dtype=torch.float32, device=trainer.strategy.root_device)
    )
    return scale


def loss_scale(trainer: Trainer) -> float | None:
    """Return the same as a number. It syncs with the device."""
    scale = unit_loss_scale(trainer)
    return None if scale is None else float(scale)


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Return the loss scale that is still in the gradients during ``on_before_optimizer_step``."""
    return (loss_scale(trainer) or 1.0) if unscales_in_step(optimizer) else 1.0
