"""Collect values from all ranks. Every rank must make the same calls, in the same order."""

from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import send
from lightning_ext.stats import Gather, alone, is_sharded, own_part

T = TypeVar("T")


def gather_all(value: T, group: Any = None) -> list[T]:
    """Return every rank's picklable ``value``, or this one's alone outside a process group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    values = [value] * torch.distributed.get_world_size(group)
    with torch.inference_mode(False):  # gloo cannot write to tensors made in inference mode
        torch.distributed.all_gather_object(values, value, group)
    return values


def gather_for(trainer: Trainer) -> Gather:
    """Return the function that collects a value from each of this Trainer's ranks."""
    # After an exception the other ranks may never come.
    return gather_all if trainer.world_size > 1 and not trainer.interrupted else alone


def gather_metric_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather a metric's state. torchmetrics' own way aborts if a rank's list is still empty."""
    parts = gather_all(state.cpu(), group)
    return [part.to(state.device) for part in [p for p in parts if p.numel()] or parts]


def counted_here(trainer: Trainer, tensor: Tensor) -> Tensor:
    """Return this rank's share of a parameter or gradient. Of replicas, rank 0's is counted."""
    sharded: Any = tensor
    counted = 0 in sharded.device_mesh.mesh if is_sharded(tensor) else trainer.is_global_zero
    share = own_part(tensor).detach()
    return share if counted else torch.empty(0, device=share.device)


def sum_over_ranks(values: Tensor, trainer: Trainer) -> Tensor:
    """Return the sum of every rank's tensor, without reading it."""
    if trainer.world_size == 1:
        return values
    on_device = send(values, trainer.strategy.root_device).clone()  # it is reduced in place
    summed: Tensor = trainer.strategy.reduce(on_device, reduce_op="sum")
    return summed
