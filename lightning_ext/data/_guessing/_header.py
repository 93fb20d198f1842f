"""Which of a table's first rows, if any, names its columns."""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import mean, median

from lightning_ext.data._column_names import ANY_LABEL_NAME, ANY_TEXT_NAME, USUAL_NAMES, fold, is_id
from lightning_ext.data._options import TableOptions

_MOST_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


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
