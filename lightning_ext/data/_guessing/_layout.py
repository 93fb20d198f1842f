"""Where a table's examples are."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import mean

from lightning_ext._core import InputError
from lightning_ext.data._cells import preview
from lightning_ext.data._column_names import ANY_LABEL_NAME, fold, known_names
from lightning_ext.data._formats._table import SAMPLE_ROWS, Row, Table
from lightning_ext.data._guessing._column import Column, mostly_filled
from lightning_ext.data._guessing._columns import Chosen, choose_columns
from lightning_ext.data._guessing._header import find_header, omits_row_names
from lightning_ext.data._limits import MAX_COLUMNS
from lightning_ext.data._notices import Position, at, counted, listed, shown, warn
from lightning_ext.data._options import TableOptions
from lightning_ext.text import TaskName

_Previews = list[tuple[int, list[str]]]  # for each row that is not empty: its index, and its cells


@dataclass(frozen=True)
class Layout:
    """Where a table's examples are.

    Attributes:
        chosen: The columns of the texts and, unless the table is to be classified, the labels.
        columns: All of them.
        width: How many cells a row may fill.
        used: How many of them are in use. Those after have no name, and are for notes if anything.
        labels: The label column's usual values.
        header: The number of the row that names the columns, if one does.
    """

    chosen: Chosen
    columns: list[Column]
    width: int
    used: int
    labels: frozenset[str]
    header: Position | None

    @property
    def text(self) -> Column:
        """The text's column, or the later one of a pair."""
        return max(self.chosen.texts, key=lambda column: column.index)

    @property
    def label(self) -> Column | None:
        """The last of the label columns."""
        return max(self.chosen.labels, key=lambda column: column.index, default=None)


def lay_out(
    table: Table, options: TableOptions, task: TaskName | None
) -> tuple[Layout, Iterator[Row]]:
    """Judge a table by its first rows. Return its layout, and the rows below its header."""
    first, filled = _first_rows(table)
    width = max(len(table.columns or ()), *(len(row) for _, row in filled))
    sample = [row + [""] * (width - len(row)) for _, row in filled]
    names, header_number, above = table.columns or [], None, list[Row]()
    allowed = width if table.columns else _usual_width([row for _, row in filled])
    header = None if table.columns is not None else _header(table, first, filled, sample, options)
    if header is not None:
        index, names = filled[header]
        if omits_row_names(names, sample[header + 1 :]):
            names = ["", *names][:width]
        header_number, allowed = first[index][0], len(names)
        above = [(first[i][0], row) for (i, _), row in zip(filled, sample[:header], strict=False)]
        first, sample = first[index + 1 :], sample[header + 1 :]
    if not sample:
        raise InputError(f"{table.name} has a header but no rows. Add one example a row.")

    names = names + [""] * (width - len(names))
    columns = [
        Column(index, name, [row[index] for row in sample if row[index]])
        for index, name in enumerate(names)
    ]
    try:
        chosen = choose_columns(columns, table, options, task)
    except InputError:
        if table.columns is not None:
            deque(table.rows, maxlen=0)  # a later record may bring the field that is missing
        for row in first:  # a split text is the likelier cause, if there is one
            if table.delimiter and any(cell.strip() for cell in row[1][allowed:]):
                raise too_wide(row, table, allowed) from None
        raise
    in_use = [column for column in columns if fold(column.name)] or mostly_filled(columns[:allowed])
    used = 1 + max(column.index for column in (*in_use, *chosen.texts, *chosen.labels))
    label = max(chosen.labels, key=lambda column: column.index, default=None)
    labels = set()
    if label:
        labels = {value for value, rows in Counter(label.values).items() if rows > 1}
        labels |= {row[label.index] for row in sample if not any(row[used:])}
    layout = Layout(chosen, columns, allowed, used, frozenset(labels - {""}), header_number)
    _report_examples_above(above, table, layout)
    if label is None:
        _report_split_lines(columns, table, layout, options)
    elif len(filled) == SAMPLE_ROWS and options.label_column is None:
        _report_late_labels(columns, table, chosen)
    return layout, chain(first, table.rows)


def _first_rows(table: Table) -> tuple[list[Row], _Previews]:
    first: list[Row] = []
    filled: _Previews = []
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
    return first, filled


def _header(
    table: Table,
    first: list[Row],
    filled: _Previews,
    sample: list[list[str]],
    options: TableOptions,
) -> int | None:
    """Return the header's index in ``sample``, and warn of a row that could be read either way."""
    gap = next((above for above, (index, _) in enumerate(filled) if index > above), 0)
    header = find_header(sample, options, gap=gap, plain=table.plain)
    doubt = header.doubt
    could_be_a_text = table.plain and table.delimiter not in ("\t", " ") and options.header is None
    if could_be_a_text and header.index is not None:
        doubt = header.index if known_names(sample[header.index], options.names) == 1 else doubt
    if doubt is not None:
        index, row = filled[doubt]
        reading = "an example" if header.index is None else "the header"
        warn(
            f"{table.name}, {table.unit} {first[index][0]}: {shown(row, 80)} was read as "
            f"{reading}. If that is wrong, set header to {str(header.index is None).lower()}."
        )
    return header.index


def _report_examples_above(above: list[Row], table: Table, layout: Layout) -> None:
    """Warn of rows above the header that have an example's form, which a title has not."""
    label = layout.label
    numbers = [
        number
        for number, cells in above
        if cells[layout.text.index]
        and (
            cells[label.index] in layout.labels
            if label
            else table.plain or all(cells[: layout.used])
        )
    ]
    if numbers:
        warn(
            f"{table.name}: left out {counted(len(numbers), 'row')} above the header "
            f"({at(table.unit, numbers)}). If they are examples, move the header up, or set "
            "header to false if there is none."
        )


def _report_split_lines(
    columns: list[Column], table: Table, layout: Layout, options: TableOptions
) -> None:
    """Warn if lines with no header were split, although each may be one text to classify."""
    others = [c for c in columns[: layout.used] if c not in layout.chosen.texts and c.values]
    if layout.header or not table.delimiter or options.delimiter or options.text_column is not None:
        return
    by_punctuation = table.plain and table.delimiter != "\t"
    # Labels repeat and ids come first, so any other column could be a piece of the texts.
    pieces = [c for c in others if c.variety > 0.8 and (c.index > 0 or c.holds_words)]
    if any(by_punctuation or mean(" " in value for value in c.values) > 0.5 for c in pieces):
        warn(
            f"{table.name}: every line was split at {table.delimiter!r}, and only {layout.text} "
            "is classified. If that is right, set text_column. If each line is one text, put a "
            "line that reads text above them."
        )


def _report_late_labels(columns: list[Column], table: Table, chosen: Chosen) -> None:
    """Warn of a column that is named as labels are, and lost for being empty in the first rows."""
    label = chosen.labels[0]
    empty = [c for c in columns if fold(c.name) and not c.values and c not in chosen.labels]
    late = [c for c in empty if chosen.by_column or fold(c.name) in ANY_LABEL_NAME]
    if late and fold(label.name) not in ANY_LABEL_NAME:
        warn(
            f"{table.name}: the labels are taken from {listed(chosen.labels)}, as {late[0]} is "
            f"empty in the first {SAMPLE_ROWS:,} rows. Set label_column to the right one."
        )


def _usual_width(rows: list[list[str]]) -> int:
    widths = sorted(map(len, rows))
    return max(widths[(len(widths) - 1) // 2], min(2, widths[-1]))


def too_wide(row: Row, table: Table, width: int) -> InputError:
    """Return the error for a row whose text an unquoted delimiter may have split."""
    number, cells = row
    return InputError(
        f"{table.name}, line {number}: there are {len(cells)} cells, but the table has "
        f"{counted(width, 'column')}: {shown(cells, 100)}. Put quotes around a text that holds "
        f"{table.delimiter!r}, name the extra column in the header, or set delimiter."
    )
