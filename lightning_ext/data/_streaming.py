"""Texts to classify, read a block at a time, so that memory does not grow with their number."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_ext._core import InputError
from lightning_ext.data._batches import Batch, FlatSequences
from lightning_ext.data._column_names import did_you_mean, fold
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._records import LateFieldError
from lightning_ext.data._formats._sources import Source, open_table
from lightning_ext.data._formats._table import Table
from lightning_ext.data._guessing._layout import Layout, lay_out
from lightning_ext.data._labelled_texts import text_blocks
from lightning_ext.data._notices import Tally, listed, shown, silently
from lightning_ext.data._options import TableOptions, position
from lightning_ext.data._tokenizing import check_form, report_cuts
from lightning_ext.text import Tokenizer

_BLOCK_ROWS = 2048


class InputRow(NamedTuple):
    """A row's text or pair as the model reads it, and its kept cells as the source has them."""

    text: Any
    kept: tuple[Any, ...]


@dataclass
class TextStream:
    """A source that is read again whenever its rows are needed.

    Attributes:
        source: A path, or rows in memory.
        name: What messages call it.
        options: How to read it.
        keep: The names or positions of the columns to hand on.
        kept_names: What the source calls those. `survey` finds this and what follows.
        kept_types: Their Arrow types, where the source has any.
        size: The number of rows.
    """

    source: Source
    name: str
    options: TableOptions
    keep: Sequence[str | int] = ()
    kept_names: list[str] = field(default_factory=list)
    kept_types: list[Any] | None = None
    size: int = 0
    _late: list[str] = field(default_factory=list)

    def survey(self, tokenizer: Tokenizer | None, *, quiet: bool = False) -> None:
        """Read all rows, to count them, to report on them, and to refuse a bad one at the start."""
        while True:
            try:
                self.size = 0
                for examples, _ in self.blocks(_BLOCK_ROWS) if quiet else self._read(_BLOCK_ROWS):
                    self.size += len(examples.inputs)
                    if tokenizer is not None:
                        check_form(examples, tokenizer)
                return
            except LateFieldError as error:
                spelt = {fold(column): str(column) for column in self.keep}
                self._late += [spelt.get(key, key) for key in error.args]

    def blocks(self, size: int = _BLOCK_ROWS) -> Iterator[tuple[Examples, list[tuple[Any, ...]]]]:
        """Yield ``size`` rows at a time, with their kept cells. Only `survey` reports on them."""
        return silently(self._read(size))

    def _read(self, size: int) -> Iterator[tuple[Examples, list[tuple[Any, ...]]]]:
        wanted = {fold(column) for column in self.keep}
        with open_table(
            self.source, self.name, self.options, labelled=False, late=self._late, wanted=wanted
        ) as table:
            layout, rows = lay_out(table, self.options, None)
            kept = [_find(column, table, layout) for column in self.keep]
            self.kept_names = [layout.columns[at].name or f"column_{at}" for at in kept]
            self.kept_types = table.types and [table.types[at] for at in kept]
            yield from text_blocks(table, layout, rows, size, kept)


def _find(column: str | int, table: Table, layout: Layout) -> int:
    """Return a column's index: by its exact name, by a name like it, or by position."""
    columns, index = layout.columns, position(column)
    found = [each for each in columns if each.name == column]
    if not found and index is not None:
        found = [columns[index]] if -len(columns) <= index < len(columns) else []
    elif not found and fold(column):
        found = [each for each in columns if fold(each.name) == fold(column)]
    if len(found) == 1:
        return found[0].index
    if table.columns is not None:
        deque(table.rows, maxlen=0)  # a later record may bring the field
    raise InputError(
        f"keep_columns has {shown(column)}, but {table.name} has "
        f"{'several such columns' if found else 'no such column'}: it has {listed(columns, 20)}. "
        "Give one of those, or a position counted from 0."
        + ("" if found else did_you_mean(column, (each.name for each in columns)))
    )


class StreamedBatches(Dataset[Any]):
    """Item ``i`` is the batch ``i`` of a stream, for a loader with a batch size of 1.

    Batches are asked for in rising order. Each rank reads and encodes all, and takes its own.

    Attributes:
        batch_size: The rows in each.
        served: The rows of the batches that have been given out, until their writer takes them.
    """

    def __init__(
        self, stream: TextStream, tokenizer: Tokenizer, batch_size: int, ranks: int
    ) -> None:
        self._stream, self._tokenizer, self._ranks = stream, tokenizer, ranks
        self.batch_size = max(min(batch_size, stream.size // ranks), 1)  # a batch for each rank
        self._batches: Iterator[tuple[int, FlatSequences, range, list[InputRow]]] | None = None
        self.served: dict[int, list[InputRow]] = {}

    def __len__(self) -> int:
        return ceil(self._stream.size / self.batch_size)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        (wanted,) = indices
        self._batches = self._batches or self._read()
        _, sequences, own, rows = next(batch for batch in self._batches if batch[0] == wanted)
        self.served[wanted] = rows[own.start : own.stop]
        if wanted + self._ranks >= len(self):  # this rank's last: read on, for the report
            deque(self._batches, maxlen=0)
            self._batches = None
        return sequences.__getitems__(own)

    def _read(self) -> Iterator[tuple[int, FlatSequences, range, list[InputRow]]]:
        stream, step, done, cut = self._stream, self.batch_size, 0, Tally()
        for examples, kept in stream.blocks(ceil(_BLOCK_ROWS / step) * step):
            tokens = self._tokenizer.encode(examples.inputs)
            cut.extend(examples.positions[index] for index in tokens.cut)
            sequences = FlatSequences(tokens.ids, tokens.offsets)
            rows = list(map(InputRow, examples.inputs, kept))
            for start in range(0, len(rows), step):
                own = range(start, min(start + step, len(rows)))
                yield (done + start) // step, sequences, own, rows
            done += len(rows)
        if done != stream.size:
            raise InputError(
                f"{stream.name} changed while it was read: it had {stream.size:,} rows, and now "
                f"has {done:,}. Run the command again once it is complete."
            )
        report_cuts(examples, cut, done, self._tokenizer, "text")
