"""Each row's text and label by a table's layout, and the rows that delimiters or quotes upset."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from lightning_ext.data._cells import CellError, cell_text, preview
from lightning_ext.data._formats._records import is_list
from lightning_ext.data._formats._table import Row, Table
from lightning_ext.data._guessing._layout import Layout, too_wide
from lightning_ext.data._notices import Position, at, counted, warn

Picked = tuple[Position, Any, Any, Sequence[Any]]


def picked(rows: Iterator[Row], table: Table, layout: Layout) -> Iterator[Picked]:
    """Yield each row's number, its text or pair, its label's cell or cells, and all of its cells.

    A pair of two empty texts is one empty text.
    """
    chosen, used = layout.chosen, layout.used
    text_of = itemgetter(*(column.index for column in chosen.texts))
    labels_at = [column.index for column in chosen.labels or chosen.texts]
    spilled = []
    for number, cells in rows:
        size = len(cells)
        if size > used and any(cells[used:]) and _spills((number, cells), table, layout):
            spilled.append(number)
        full = cells if size >= used else [*cells, *[None] * (used - size)]
        text = text_of(full)
        try:
            if type(text) is not str and is_list(text) and len(text) == 2:
                text = pair if any(pair := tuple(map(cell_text, text))) else ""
            else:
                text = cell_text(text)
        except CellError as error:
            raise error.at(table.name, table.unit, number) from None
        label = [full[index] for index in labels_at] if chosen.by_column else full[labels_at[0]]
        yield number, text, label, cells
    if spilled:
        warn(
            f"{table.name}: left out what unnamed columns hold in {counted(len(spilled), 'row')} "
            f"({at(table.unit, spilled)}), which may be the rest of the text. Put each text in one "
            "cell, in quotes if it holds the delimiter, or name those columns."
        )


def _spills(row: Row, table: Table, layout: Layout) -> bool:
    """Say whether a text may go on in unnamed columns. Refuse a row that a split has shifted."""
    _, cells = row
    extra = list(map(preview, cells[layout.used :]))
    if not any(extra):
        return False
    text_at, label_at = layout.text.index, layout.label.index if layout.label else -1
    label_in_place = text_at < label_at and preview(cells[label_at]) in layout.labels
    if table.delimiter:
        beyond = [cell.strip() for cell in cells[layout.width :]]
        label_pushed_out = not layout.labels.isdisjoint(beyond) or (
            text_at < label_at and not label_in_place and not layout.labels.isdisjoint(extra)
        )
        if label_pushed_out or (any(beyond[:1]) and not label_in_place):
            raise too_wide(row, table, layout.used)
    # A split text pushes the cells after it along, so it leaves no gap unless it is the last.
    return not label_in_place and (text_at == layout.used - 1 or bool(extra[0]))


def report_swallowed_rows(table: Table, classes: Collection[str]) -> None:
    """Warn of two stray quotes, which are valid CSV and make one cell of the rows between them."""
    found = {
        number: cell.count("\n") + 1
        for number, cells in table.spanning
        for cell in cells
        if "\n" in cell and _holds_rows(cell, len(cells), table.delimiter or "", classes)
    }
    if found:
        warn(
            f"{table.name}, {at(table.unit, list(found))}: a quoted text spans lines that look "
            f"like rows of their own, so {sum(found.values()):,} lines were read as "
            f"{counted(len(found), 'row')}. If its opening quote is part of the text, write it as "
            '""", or set quotes to false.'
        )


def _holds_rows(cell: str, width: int, delimiter: str, classes: Collection[str]) -> bool:
    """Say whether a cell's lines hold labels or, if there are none, as many cells as rows do."""
    first, *middle, last = (line.split(delimiter) for line in cell.split("\n"))
    if classes:
        parts = chain(first[1:], last[:-1], *(line for line in middle if len(line) > 1))
        return any(part.strip() in classes for part in parts)
    # A comma in a sentence has a space after it, and one between cells has none.
    delimiters = re.findall(re.escape(delimiter) + "(?! )" * (delimiter in ",;"), cell)
    return len(delimiters) >= (1 + sum(map(any, middle))) * (width - 1)
