"""Find the row that a distributed sampler repeats to give every rank as many as the others."""

import warnings
from typing import Any

from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ext._core import leaves_of, map_tensors
from lightning_ext._lightning._private import unwrap_batch_sampler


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
    num_real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if num_real >= len(sampler):
        return rows
    if batches is None:  # each item is a whole batch
        return rows if batch_idx < num_real else map_tensors(lambda t: t[:0], rows)
    if type(unwrap_batch_sampler(batches)).__iter__ is not BatchSampler.__iter__:
        return _left_in(rows, "the loader's own batch sampler may reorder rows")
    keep = num_real - batch_idx * batches.batch_size
    if keep >= batches.batch_size:
        return rows
    if any(t.shape[:1] != (keep + 1,) for t in leaves_of(rows) if isinstance(t, Tensor)):
        return _left_in(rows, "the first dimension of the output or the target is not the batch")
    return map_tensors(lambda t: t[:keep], rows)


def _left_in(rows: Any, reason: str) -> Any:
    warnings.warn(
        f"The row that the distributed sampler repeats cannot be found, because {reason}. It "
        "counts twice. For exact results, evaluate on one device.",
        stacklevel=2,
    )
    return rows
