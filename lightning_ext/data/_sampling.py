"""Which rows are held out, and the order of the others: seeded, shared among ranks, resumable."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ext._core import KnowsSources, check_format_version
from lightning_ext.data._batches import FlatSequences
from lightning_ext.data._examples import Examples

_FORMAT_VERSION = 2
_BATCHES_IN_A_POOL = 50  # sorted by length together, as in transformers' LengthGroupedSampler


def held_out(strata: Sequence[Hashable], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Choose ``fraction`` of the rows, each class in proportion, leaving every class a row.

    Example:
        >>> held_out(["a"] * 8 + ["b"] * 4 + ["c"], 0.25, seed=0).nonzero()[0].size
        3
    """
    codes: dict[Hashable, int] = {}
    classes = np.fromiter((codes.setdefault(s, len(codes)) for s in strata), np.int64, len(strata))
    sizes = np.bincount(classes)
    # RandomState's numbers are fixed for good, so a checkpoint's split survives a NumPy upgrade.
    random = np.random.RandomState(seed)

    shares = sizes * fraction
    quotas = np.minimum(shares.astype(np.int64), sizes - 1)
    wanted = max(round(len(strata) * fraction), int(fraction > 0))
    by_remainder = np.lexsort((random.random_sample(len(sizes)), quotas - shares))
    with_room = by_remainder[(quotas < sizes - 1)[by_remainder]]
    quotas[with_room[: max(wanted - quotas.sum(), 0)]] += 1

    order = np.lexsort((random.random_sample(len(strata)), classes))
    place_in_class = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = np.zeros(len(strata), dtype=np.bool_)
    chosen[order] = place_in_class < np.repeat(quotas, sizes)
    return chosen


class BatchOrder(DistributedSampler[int]):
    """This rank's rows for an epoch, batch after batch.

    All ranks compute one order of optimizer steps and take every n-th row of it. So a step's rows
    are of similar length, and are the same however they are split into ranks and micro-batches.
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
        self.window = 1  # micro-batches in an optimizer step
        # Every rank must take as many steps. Rows repeat only if the last batch misses a rank.
        last = len(rows) % (batch_size * num_replicas)
        self.total_size = len(rows) + (num_replicas - last if 0 < last < num_replicas else 0)
        self.num_samples = len(range(rank, self.total_size, num_replicas))

    def __iter__(self) -> Iterator[int]:
        return map(int, self.rows()[self.first_batch * self.batch_size :])

    def rows(self) -> NDArray[np.int64]:
        """Return the whole epoch's."""
        random = np.random.default_rng([self.seed, self.epoch])
        order = random.permutation(len(self.lengths))
        if self.group_by_length:
            self._group(order, random)
        return np.resize(order, self.total_size)[self.rank :: self.num_replicas]

    def _group(self, order: NDArray[np.int64], random: np.random.Generator) -> None:
        """Sort the full steps' rows within pools, then shuffle those steps, in place."""
        size = self.batch_size * self.num_replicas * self.window
        full = order[: len(order) - len(order) % size]
        pools = np.arange(len(full)) // (size * _BATCHES_IN_A_POOL)
        batches = full[np.lexsort((self.lengths[full], pools))].reshape(-1, size)
        full[:] = random.permutation(batches).ravel()


class TrainingLoader(DataLoader[Any], KnowsSources):
    """A loader that a checkpoint resumes at the batch where it stopped, even within an epoch."""

    sampler: BatchOrder
    _position = (0, 0)  # the epoch, and how many of its batches have been handed out
    _resuming = False
    examples: Examples | None = None  # beside the rows
    accumulation: Callable[[], int] | None = None  # asked each epoch, as a schedule may change it

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.batch_size is None:  # a copy that Lightning has made, to predict on these rows
            yield from super().__iter__()
            return
        # As a generator this starts late, which matters: on resuming, Lightning asks for the
        # iterator before it sets the epoch, and workers would fetch another epoch's rows.
        epoch, done = self._position
        first = done if self._resuming and epoch == self.sampler.epoch else 0
        self.sampler.first_batch, self._resuming = first, False
        if not first:  # a resumed epoch keeps the order that it began with
            self.sampler.window = self.accumulation() if self.accumulation else 1
        # Making the iterator draws a random number, which a resumed epoch has drawn already.
        with torch.random.fork_rng(devices=[], enabled=first > 0):
            batches = super().__iter__()
        for done, batch in enumerate(batches, first + 1):
            self._position = (self.sampler.epoch, done)
            yield batch
        self.sampler.epoch += 1  # for a plain loop. A Trainer sets it again.

    def source_of(self, batch_idx: int, rows: list[int]) -> str | None:
        if self.examples is None:
            return None
        order = copy.copy(self.sampler)
        order.epoch = self._position[0]  # which reading ahead may have left behind
        chosen = order.rows()[batch_idx * order.batch_size :][rows]
        positions = [self.examples.positions[index] for index in chosen]
        return f"{self.examples.source}, {self.examples.at(positions)}"

    def state_dict(self) -> dict[str, int]:
        epoch, done = self._position
        state = {"format_version": 1, "epoch": epoch, "batches": done}
        if self.sampler.window > 1:  # an order that format 1 cannot describe
            state |= {"format_version": _FORMAT_VERSION, "window": self.sampler.window}
        return state

    def load_state_dict(self, state: dict[str, int]) -> None:
        check_format_version("The loader's state", state.get("format_version"), _FORMAT_VERSION)
        self._position = (state["epoch"], state["batches"])
        self.sampler.window = state.get("window", 1)
        self._resuming = state["batches"] < len(self)
