"""Collect values from all ranks. Every rank must make the same calls, in the same order."""

import hashlib
from typing import Any, TypeVar

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ext._compat.lightning import unwrap_batch_sampler
from lightning_ext._compat.sharding import flat_shards
from lightning_ext._compat.torch import in_process_group, leaves_of, map_tensors
from lightning_ext._utils.devices import send
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.files import local_path
from lightning_ext.stats import Gather, alone, is_sharded, own_part

T = TypeVar("T")


def gather_all(value: T, group: Any = None) -> list[T]:
    """Return every rank's picklable ``value``, or this one's alone outside a process group."""
    if not in_process_group():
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


class Shares:
    """This rank's part of each parameter and gradient. Over all ranks, each value counts once.

    Attributes:
        flat: The way to them, if the strategy has flattened the parameters.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.flat = trainer, flat_shards(trainer)

    def weights(self, parameter: Tensor) -> Tensor:
        """Return the share of a parameter. Of copies, rank 0's is counted."""
        return self.flat.weights(parameter) if self.flat else self._counted(parameter)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Return the share of its gradient. ``None`` is the answer on all ranks or on none."""
        if self.flat is None:
            return None if parameter.grad is None else self._counted(parameter.grad)
        found = self.flat.gradient(parameter)
        return parameter.new_empty(0) if found is None and parameter.requires_grad else found

    def _counted(self, tensor: Any) -> Tensor:
        is_first = self._trainer.is_global_zero
        counted = 0 in tensor.device_mesh.mesh if is_sharded(tensor) else is_first
        share = own_part(tensor).detach()
        return share if counted else torch.empty(0, device=share.device)


def sum_over_ranks(values: Tensor, trainer: Trainer) -> Tensor:
    """Return the sum of every rank's tensor, without reading it."""
    if trainer.world_size == 1:
        return values
    on_device = send(values, trainer.strategy.root_device).clone()  # it is reduced in place
    summed: Tensor = trainer.strategy.reduce(on_device, reduce_op="sum")
    return summed


def check_same_files(files: dict[str, object]) -> None:
    """Refuse nodes whose copies of a file or a folder differ."""
    first, *others = gather_all({name: _digest(source) for name, source in files.items()})
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if first[name] != other.get(name)]:
            raise InputError(
                f"The content of {differing[0]} differs between ranks 0 and {rank}. Give all "
                "nodes the same files."
            )


def _digest(source: object) -> list[Any] | None:
    """Return a hash of each local file. All nodes read the same remote one."""
    if isinstance(source, list | tuple):
        return list(map(_digest, source))
    if (path := local_path(source)) is None:
        return None
    disk, digests = fsspec.filesystem("file"), []
    for file_name in disk.find(str(path)):
        digest = hashlib.sha256()
        with disk.open(file_name) as file:
            while block := file.read(2**20):
                digest.update(block)
        digests.append(digest.hexdigest())
    return digests


def without_repeats(rows: Any, loader: Any, batch_idx: int) -> Any:
    """Cut the repeated row, if this batch ends with one, from each tensor in ``rows``.

    Args:
        rows: Tensors, nested or not, that have the batch as their first dimension.
        loader: Where the batch came from.
        batch_idx: The batch's index there.
    """
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or isinstance(
        sampler, UnrepeatedDistributedSampler
    ):
        return rows

    # The sampler deals rows out in turn and appends its repeats, so a rank has one at most: last.
    num_rows = len(sampler.dataset)  # type: ignore[arg-type]
    if sampler.total_size <= num_rows:
        return rows
    num_real = len(range(sampler.rank, num_rows, sampler.num_replicas))
    if batches is None:  # each item is a whole batch
        return rows if batch_idx < num_real else map_tensors(lambda t: t[:0], rows)
    # Every rank refuses these at its first batch, whether or not it has the repeat.
    batches = unwrap_batch_sampler(batches)
    if hasattr(batches, "edges"):  # the DataModules', which gives a long row a batch of its own
        start, stop = batches.edges[batch_idx : batch_idx + 2].tolist()
    elif type(batches).__iter__ is BatchSampler.__iter__:
        start, stop = batch_idx * batches.batch_size, (batch_idx + 1) * batches.batch_size
    else:
        raise _cannot_find("the loader's own batch sampler may reorder rows")
    size = min(stop, len(sampler)) - start
    if any(t.shape[:1] != (size,) for t in leaves_of(rows) if isinstance(t, Tensor)):
        raise _cannot_find("the first dimension of the output or the target is not the batch")
    return rows if start + size <= num_real else map_tensors(lambda t: t[:-1], rows)


def _cannot_find(reason: str) -> InputError:
    return InputError(
        f"The distributed sampler repeats a row, which cannot be left out because {reason}. "
        "Evaluate on one device, or on a number of rows that is a multiple of the devices."
    )
