"""The order of the training rows: seeded, grouped by length, shared among ranks, resumable."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ext._core import check_format_version
from lightning_ext.data._batches import FlatSequences

_FORMAT_VERSION = 1
_BATCHES_IN_A_POOL = 50


class BatchOrder(DistributedSampler[int]):
    """This rank's rows for an epoch, batch after batch.

    All ranks compute one order of global batches and take every n-th row of it, so at each step
    they work on rows of like length, and together on the batch that one process would have had.
    Being a ``DistributedSampler`` tells Lightning not to shard it again.
    """

    def __init__(
        self,
        rows: FlatSequences,
        batch_size: int,
        *,
        group_by_length: bool,
        seed: int,
        num_replicas: int = 1,
        rank: int = 0,
    ) -> None:
        super().__init__(rows, num_replicas, rank, seed=seed)
        self.lengths = rows.lengths
        self.batch_size = batch_size
        self.group_by_length = group_by_length
        self.first_batch = 0
        # Every rank must take as many steps. Rows repeat only if the last batch misses a rank.
        last = len(rows) % (batch_size * num_replicas)
        self.total_size = len(rows) + (num_replicas - last if 0 < last < num_replicas else 0)
        self.num_samples = len(range(rank, self.total_size, num_replicas))

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        order = random.permutation(len(self.lengths))
        if self.group_by_length:
            self._group(order, random)
        mine = np.resize(order, self.total_size)[self.rank :: self.num_replicas]
        return map(int, mine[self.first_batch * self.batch_size :])

    def _group(self, order: NDArray[np.int64], random: np.random.Generator) -> None:
        """Sort the full batches' rows within pools, then shuffle those batches, in place."""
        size = self.batch_size * self.num_replicas
        full = order[: len(order) - len(order) % size]
        pools = np.arange(len(full)) // (size * _BATCHES_IN_A_POOL)
        batches = full[np.lexsort((self.lengths[full], pools))].reshape(-1, size)
        full[:] = random.permutation(batches).ravel()


class TrainingLoader(DataLoader[Any]):
    """A loader that a checkpoint resumes at the batch where it stopped, even within an epoch."""

    sampler: BatchOrder
    _position = (0, 0)  # the epoch, and how many of its batches have been handed out
    _resuming = False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.batch_size is None:  # a copy that Lightning has made, to predict on these rows
            yield from super().__iter__()
            return
        # As a generator this starts late, which matters: on resuming, Lightning asks for the
        # iterator before it sets the epoch, and workers would fetch another epoch's rows.
        epoch, done = self._position
        first = done if self._resuming and epoch == self.sampler.epoch else 0
        self.sampler.first_batch, self._resuming = first, False
        for done, batch in enumerate(super().__iter__(), first + 1):
            self._position = (self.sampler.epoch, done)
            yield batch
        self.sampler.epoch += 1  # for a plain loop. A Trainer sets it anew.

    def state_dict(self) -> dict[str, int]:
        epoch, done = self._position
        return {"format_version": _FORMAT_VERSION, "epoch": epoch, "batches": done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        check_format_version("The loader's state", state.get("format_version"), _FORMAT_VERSION)
        self._position = (state["epoch"], state["batches"])
        self._resuming = state["batches"] < len(self)
