"""What callbacks need to know about the other processes."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext.stats._measure import Gather, alone
from lightning_ext.stats._sample import is_sharded, own_part

# These keep each rank's share of the parameters in flat buffers that do not say whose values
# they are.
_OPAQUE_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}


def gather_for(trainer: Trainer) -> Gather:
    """Return the function that collects a value from every rank. All ranks must call it."""
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    # After an exception the other ranks may never come.
    return _all_gather if joined and trainer.world_size > 1 and not trainer.interrupted else alone


def _all_gather(value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def hides_parameters(trainer: Trainer) -> bool:
    """Say whether the strategy keeps whole parameters and gradients out of a callback's reach."""
    return any(kind.__name__ in _OPAQUE_STRATEGIES for kind in type(trainer.strategy).__mro__)


def counted_here(trainer: Trainer, tensor: Tensor) -> Tensor:
    """Return this rank's share of a parameter or gradient. Of replicas, rank 0's is counted."""
    sharded: Any = tensor
    counted = 0 in sharded.device_mesh.mesh if is_sharded(tensor) else trainer.is_global_zero
    share = own_part(tensor).detach()
    return share if counted else torch.empty(0, device=share.device)
