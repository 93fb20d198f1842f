"""Where a table's examples are: its header, its columns, and each row's text and label."""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from statistics import mean, median
from typing import Any

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import (
    ANY_LABEL_NAME,
    ANY_TEXT_NAME,
    USUAL_NAMES,
    CellError,
    cell_text,
    fold,
    is_id,
    is_list,
    known_names,
    preview,
)
from lightning_ext.data._columns import Chosen, Column, choose_columns, mostly_filled
from lightning_ext.data._messages import (
    MAX_COLUMNS,
    Position,
    Tally,
    at,
    counted,
    listed,
    shown,
    warn,
)
from lightning_ext.data._targets import Codec
from lightning_ext.data.formats._table import SAMPLE_ROWS, Row, Table, TableOptions

_Previews = list[tuple[int, list[str]]]  # for each row that is not empty: its index, and its cells

_MOST_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")

Picked = tuple[Position, Any, Any, Sequence[Any]]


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
    table: Table, options: TableOptions, task: Codec | None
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


@dataclass(frozen=True)
class Header:
    """The header's index among the rows, or ``None``; and a row that could be read either way."""

    index: int | None
    doubt: int | None = None


def find_header(rows: list[list[str]], options: TableOptions, *, gap: int, plain: bool) -> Header:
    """Find the header among non-empty rows of equal width, past any title.

    Args:
        rows: Their cells.
        options: The user's.
        gap: How many of them stand above the first empty row.
        plain: As ``Table.plain``.
    """
    if options.header is False:
        return Header(None)
    top = rows[:_MOST_TITLE_ROWS]
    if "text" in map(fold, top[0]) and any(map(is_id, top[0])):
        return Header(0)
    for index, row in enumerate(top):
        if _names_both_columns(row, options):
            # Sorting a sheet can carry its header down among the examples, which are no title.
            examples = sum(_shares_a_value(above, rows[index + 1 :]) for above in rows[:index])
            return Header(index if examples < 3 else None)
    filled = [sum(map(bool, row)) for row in rows]
    if max(filled) == 1:
        return _header_of_one_column(rows, options, gap, plain)

    # A title fills fewer cells than the rows do. A header may leave an index column unnamed.
    least = max(2, median(filled) - 1)
    wide = [index for index in range(len(top)) if filled[index] >= least] or [0]
    for index, row in enumerate(top):
        if index in wide and _shares_a_value(row, rows[index + 1 :]):
            break  # it is an example, so no later row is the header
        named = not (USUAL_NAMES | options.names).isdisjoint(map(fold, row))
        if (
            named
            and (index == wide[0] or _looks_like_names(row))
            and _heads(row, rows[index + 1 :])
        ):
            return Header(index)
    first = wide[0]
    is_header, sure = (True, True) if options.header else _judge(rows[first], rows[first + 1 :])
    for index in wide[1:]:
        if _shares_a_value(rows[index - 1], rows[index:]) or not _looks_like_names(rows[index - 1]):
            break
        if _judge(rows[index], rows[index + 1 :]) == (True, True):
            return Header(index, doubt=index)  # above it are details of the export: "Author, Ana"
    return Header(first if is_header else None, None if sure else first)


def omits_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Say whether each row starts with a name that the header has no cell for, as R writes them."""
    width = 1 + max(index for index, name in enumerate(header) if name)
    names, columns = header[:width], list(zip(*rows, strict=True))
    if len(columns) <= width or mean(map(bool, columns[width])) < 0.5:
        return False
    if not names[0] or any(map(any, columns[width + 1 :])) or len(set(columns[0])) < len(rows):
        return False
    words = [mean(map(_size, column)) for column in columns]
    if fold(names[0]) in ANY_TEXT_NAME and words[1] > words[0] == 1:
        return True
    if is_id(names[0]) and not all(re.fullmatch(r"\S*\d\S*", cell) for cell in columns[1]):
        return False  # the numbers are that column's own, and a text was split
    texts = [index for index, name in enumerate(names) if fold(name) in ANY_TEXT_NAME]
    return all(map(str.isdecimal, columns[0])) and all(words[i + 1] >= words[i] for i in texts)


def _names_both_columns(row: list[str], options: TableOptions) -> bool:
    names = set(map(fold, row))
    expected = len(names & options.names) >= 2
    return expected or bool(names & ANY_TEXT_NAME and names & ANY_LABEL_NAME)


def _header_of_one_column(
    rows: list[list[str]], options: TableOptions, gap: int, plain: bool
) -> Header:
    """Take a row for the header only by its name, since each other row must get a prediction."""
    cells = ["".join(row) for row in rows]
    for index, cell in enumerate(cells[:5]):
        if fold(cell) in options.names | (USUAL_NAMES if index == 0 else {"text"}):
            # A text can read "text", so the rows above must stand apart or read as a title does.
            titled = not plain and not any(above[0].islower() for above in cells[:index])
            if options.header or index in (0, gap) or titled:
                return Header(index)
            return Header(None, None if plain else index)
    if options.header:
        return Header(0)
    doubtful = _looks_like_names(rows[0]) and _shorter_than_prose(rows[0], rows[1:])
    return Header(None, 0 if doubtful else None)


def _heads(row: list[str], below: list[list[str]]) -> bool:
    """Say whether a row with a usual name is more than a title, or a label that is such a word."""
    if sum(map(bool, row)) > 1:
        return True
    column = next(index for index, cell in enumerate(row) if cell)
    return fold(row[column]) in ANY_TEXT_NAME and bool(below) and not _looks_like_names(below[0])


def _shares_a_value(row: list[str], below: list[list[str]]) -> bool:
    """Say whether one of a row's cells comes again in its column, as a label does."""
    others = (other for other in below if other != row)  # joined files repeat their header
    return any(a and a == b for other in others for a, b in zip(row, other, strict=True))


def _judge(row: list[str], below: list[list[str]]) -> tuple[bool, bool]:
    """Say whether a row with no usual name is a header, and whether that is certain."""
    cells = [cell for cell in row if cell]
    if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:
        return True, True  # what pandas writes for columns with no names
    if not below or _shares_a_value(row, below) or any(map(_NUMBER.fullmatch, cells)):
        return False, True
    columns = [[cell for cell in column if cell] for column in zip(*below, strict=True)]
    for cell, column in zip(row, columns, strict=True):
        if cell and len(column) > 1 and all(map(_NUMBER.fullmatch, column)):
            return True, True
    # Where every other label comes more than once, one that does not is probably no label.
    odd_one_out = any(column and min(Counter(column).values()) > 1 for column in columns)
    if not _looks_like_names(row):
        return False, not odd_one_out
    shorter = _shorter_than_prose(row, below)
    return shorter or odd_one_out, shorter and odd_one_out


def _looks_like_names(row: list[str]) -> bool:
    return all(_size(cell) <= 3 and not cell.endswith((".", "?", "!")) for cell in row)


def _shorter_than_prose(row: list[str], below: list[list[str]]) -> bool:
    size = max(map(_size, row))
    return bool(below) and mean(max(map(_size, other)) > size for other in below) >= 0.9


def _size(cell: str) -> int:
    """Count words, or pairs of characters in a script that has no spaces."""
    return len(cell.split()) + sum(character >= "\u2e80" for character in cell) // 2


def picked(rows: Iterator[Row], table: Table, layout: Layout) -> Iterator[Picked]:
    """Yield each row's number, its text or pair, its label's cell or cells, and all of its cells.

    A pair of two empty texts is one empty text.
    """
    chosen, used = layout.chosen, layout.used
    text_of = itemgetter(*(column.index for column in chosen.texts))
    labels_at = [column.index for column in chosen.labels or chosen.texts]
    spilled = Tally()
    for number, cells in rows:
        size = len(cells)
        if size > used and any(cells[used:]) and _spills((number, cells), table, layout):
            spilled.extend([number])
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


class SwallowedRows:
    """Finds two stray quotes, which are valid CSV and make one cell of the rows between them."""

    def __init__(self, table: Table, classes: Collection[str] = ()) -> None:
        self._table, self._classes = table, classes
        self._found, self._lines = Tally(), 0

    def look(self) -> None:
        """Judge the rows so far that span lines, and have the table forget them."""
        table = self._table
        found = {
            number: cell.count("\n") + 1
            for number, cells in table.spanning
            for cell in cells
            if "\n" in cell and _holds_rows(cell, len(cells), table.delimiter or "", self._classes)
        }
        table.spanning.clear()
        self._found.extend(found)
        self._lines += sum(found.values())

    def report(self) -> None:
        """Warn of all that there are."""
        self.look()
        if found := self._found:
            warn(
                f"{self._table.name}, {at(self._table.unit, found)}: a quoted text spans lines "
                f"that look like rows of their own, so {self._lines:,} lines were read as "
                f"{counted(len(found), 'row')}. If its opening quote is part of the text, write it "
                'as "", or set quotes to false.'
            )


def _holds_rows(cell: str, width: int, delimiter: str, classes: Collection[str]) -> bool:
    """Say whether a cell's lines hold labels or, if there are none, as many cells as rows do."""
    first, *middle, last = (line.split(delimiter) for line in cell.split("\n"))
    if classes:
        parts = chain(first[1:], last[:-1], *(line for line in middle if len(line) > 1))
        return any(part.strip() in classes for part in parts)
    # A comma in a sentence has a space after it, and one between cells has none.
    delimiters = re.findall(re.escape(delimiter) + ("(?! )" if delimiter in ",;" else ""), cell)
    return len(delimiters) >= (1 + sum(map(any, middle))) * (width - 1)
