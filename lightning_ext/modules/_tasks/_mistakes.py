"""Keep the worst mistakes of an evaluation, each with the input that it was made on."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from lightning_ext._core import to_host
from lightning_ext.modules._batches import padded_sequences
from lightning_ext.stats import Gather
from lightning_ext.text import Tokenizer

_OVERALL, _IN_A_GROUP, _MOST_GROUPS = 25, 3, 200
_LONGEST_INPUT = 300


class _Mistake(NamedTuple):
    size: float
    recency: int  # of two alike, the earlier stays
    input: str | int  # a text, or a row's number on its rank
    details: Any


class Mistakes:
    """The 25 largest mistakes, and the 3 largest of each group, such as a class."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._overall: list[_Mistake] = []
        self._groups: defaultdict[Hashable, list[_Mistake]] = defaultdict(list)
        self._serial = count(step=-1)
        self._rows_seen = 0

    def add(
        self,
        batch: Any,
        sizes: Tensor,
        positions: Tensor,
        details: Callable[[int], Any],
        groups: Tensor | None = None,
    ) -> None:
        """Consider a batch's answers. All tensors are on the host.

        Args:
            batch: ``None`` in training, where none are kept.
            sizes: How bad each answer is, and 0 for a right one.
            positions: Where in the batch each is: its row, and perhaps its token.
            details: Returns what to keep of the answer at an index.
            groups: Each answer's.
        """
        if batch is None:
            return
        wrong = (sizes > 0).nonzero()[:, 0]
        wrong = wrong[sizes[wrong].argsort(descending=True, stable=True)]
        of_group = [None] * len(wrong) if groups is None else groups[wrong].tolist()
        name = self._namer(batch)
        for index, size, group in zip(wrong.tolist(), sizes[wrong].tolist(), of_group, strict=True):
            heaps = [(self._overall, _OVERALL)]
            if group is not None and (group in self._groups or len(self._groups) < _MOST_GROUPS):
                heaps.append((self._groups[group], _IN_A_GROUP))
            heaps = [
                (heap, room) for heap, room in heaps if len(heap) < room or size > heap[0].size
            ]
            if heaps:
                where = name(positions[index].tolist())
                mistake = _Mistake(size, next(self._serial), where, details(index))
            for heap, room in heaps:
                (heapq.heappush if len(heap) < room else heapq.heappushpop)(heap, mistake)

    def end_batch(self, rows: int) -> None:
        """Note how many rows a batch had, by which those with no text are numbered."""
        self._rows_seen += rows

    def overall(self, gather: Gather) -> list[tuple[str, Any]]:
        """Return the inputs and details of all ranks' largest mistakes, the largest first."""
        return _largest(gather(self._overall), _OVERALL)

    def by_group(self, gather: Gather) -> list[tuple[str, Any]]:
        """Return the same for one group after the other."""
        by_rank = gather(dict(self._groups))
        return [
            found
            for group in sorted(set().union(*by_rank))
            for found in _largest([own.get(group, []) for own in by_rank], _IN_A_GROUP)
        ]

    def _namer(self, batch: Any) -> Callable[[list[int]], str | int]:
        """Return what gives the text behind a row, or a position in it, as the model saw it."""
        sequences, tokenizer = padded_sequences(batch), self._tokenizer
        if sequences is None or tokenizer is None:
            return lambda position: self._rows_seen + position[0]
        on_host = cache(lambda: [to_host(part) for part in sequences])

        def name(position: list[int]) -> str:
            (ids, lengths), (row, *mark) = on_host(), position
            text = tokenizer.decode(ids[row, : lengths[row]].tolist(), mark=next(iter(mark), None))
            return text[:_LONGEST_INPUT]

        return name


def _largest(by_rank: Sequence[Sequence[_Mistake]], most: int) -> list[tuple[str, Any]]:
    named = [  # ranks are dealt the rows in turn
        m if isinstance(m.input, str) else m._replace(input=f"row {m.input * len(by_rank) + rank}")
        for rank, found in enumerate(by_rank)
        for m in found
    ]
    largest = sorted(named, key=lambda mistake: mistake[:2], reverse=True)[:most]
    return [(str(mistake.input), mistake.details) for mistake in largest]
