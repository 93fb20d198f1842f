"""Where a table's examples are, and each row's text and label by that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._cells import CellError, cell_text, preview
from lightning_ext.data._formats._table import SAMPLE_ROWS, Row, Table
from lightning_ext.data._guessing._columns import Column, choose_columns
from lightning_ext.data._guessing._header import find_header
from lightning_ext.data._limits import MAX_COLUMNS
from lightning_ext.data._notices import counted, shown, warn
from lightning_ext.data._options import TableOptions

Picked = tuple[int, str, Any, Sequence[Any]]


@dataclass(frozen=True)
class Layout:
    """Where a table's examples are.

    Attributes:
        text: The text's column.
        label: The label's, unless the table is to be classified.
        width: How many cells a row may fill.
        labels: The label column's usual values.
        header: The number of the row that names the columns, if one does.
    """

    text: Column
    label: Column | None
    width: int
    labels: frozenset[str]
    header: int | None


def lay_out(table: Table, options: TableOptions, labelled: bool) -> tuple[Layout, Iterator[Row]]:
    """Judge a table by its first rows. Return its layout, and the rows below its header."""
    first: list[Row] = []
    filled: list[tuple[int, list[str]]] = []  # an index into `first`, and that row's previews
    for number, cells in table.rows:
        if len(cells) > MAX_COLUMNS:
            raise InputError(
                f"{table.name}, {table.unit} {number}: there are {len(cells):,} columns, and the "
                f"limit is {MAX_COLUMNS:,}. Put each example in a row of its own."
            )
        previews = list(map(preview, cells))
        if any(previews):
            filled.append((len(first), previews))
        if filled or table.columns is not None:
            first.append((number, cells))
        if len(filled) == SAMPLE_ROWS or len(first) == 100 * SAMPLE_ROWS:
            break
    if not filled:
        raise InputError(f"{table.name} is empty. It should hold one example a row.")

    width = max(len(table.columns or ()), *(len(row) for _, row in filled))
    sample = [row + [""] * (width - len(row)) for _, row in filled]
    names, header_number = table.columns or [], None
    allowed = width if table.columns else _usual_width([row for _, row in filled])
    if table.columns is None:
        header = find_header(sample, options)
        if header.doubt is not None:
            index, row = filled[header.doubt]
            reading = "an example" if header.index is None else "the header"
            warn(
                f"{table.name}, {table.unit} {first[index][0]}: {shown(row, 80)} was read as "
                f"{reading}. If that is wrong, set header to {str(header.index is None).lower()}."
            )
        if header.index is not None:
            index, names = filled[header.index]
            header_number, allowed = first[index][0], len(names)
            first, sample = first[index + 1 :], sample[header.index + 1 :]
    if not sample:
        raise InputError(f"{table.name} has a header but no rows. Add one example a row.")

    names = names + [""] * (width - len(names))
    columns = [
        Column(index, name, [row[index] for row in sample if row[index]])
        for index, name in enumerate(names)
    ]
    try:
        text, label = choose_columns(columns, table.name, options, labelled=labelled)
    except InputError:
        for number, cells in first:  # a split text is the likelier cause, if there is one
            if _overflows(cells, table, allowed):
                raise _too_wide(number, cells, table, allowed) from None
        raise
    labels = set()
    if label:
        labels = {value for value, rows in Counter(label.values).items() if rows > 1}
        labels |= {row[label.index] for row in sample if not any(row[allowed:])}
    layout = Layout(text, label, allowed, frozenset(labels - {""}), header_number)
    return layout, chain(first, table.rows)


def _usual_width(rows: list[list[str]]) -> int:
    widths = sorted(map(len, rows))
    return max(widths[(len(widths) - 1) // 2], min(2, widths[-1]))


def _overflows(cells: Sequence[Any], table: Table, width: int) -> bool:
    return bool(table.delimiter) and any(cell.strip() for cell in cells[width:])


def _has_only_notes(cells: Sequence[str], layout: Layout) -> bool:
    """Say whether a row's extra cells are stray notes, and not pushed out by a split text."""
    extra = [cell.strip() for cell in cells[layout.width :]]
    label_at = layout.label.index if layout.label else -1
    in_place = (
        layout.text.index < label_at < len(cells) and preview(cells[label_at]) in layout.labels
    )
    return (in_place or not extra[0]) and layout.labels.isdisjoint(extra)


def _too_wide(number: int, cells: Sequence[Any], table: Table, width: int) -> InputError:
    return InputError(
        f"{table.name}, line {number}: there are {len(cells)} cells, but the table has "
        f"{counted(width, 'column')}: {shown(cells, 100)}. Put quotes around a text that holds "
        f"{table.delimiter!r}, name the extra column in the header, or set delimiter."
    )


def picked(rows: Iterator[Row], table: Table, layout: Layout) -> Iterator[Picked]:
    """Yield each row's number, its text, its label's cell, and all of its cells."""
    text_at = layout.text.index
    label_at = layout.label.index if layout.label else text_at
    for number, cells in rows:
        size = len(cells)
        too_wide = size > layout.width and _overflows(cells, table, layout.width)
        if too_wide and not _has_only_notes(cells, layout):
            raise _too_wide(number, cells, table, layout.width)
        try:
            text = cell_text(cells[text_at]) if text_at < size else ""
        except CellError as error:
            raise error.at(table.name, table.unit, number) from None
        yield number, text, cells[label_at] if label_at < size else None, cells
