"""How lines of text are to be split: at which character, and what their quotes mean."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from statistics import mean
from typing import Any, NamedTuple

from lightning_ext._core import InputError
from lightning_ext.data._column_names import ANY_TEXT_NAME, USUAL_NAMES, fold, known_names
from lightning_ext.data._formats._label_lines import start_with_labels
from lightning_ext.data._options import TableOptions

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
ONE_COLUMN = "\x1f"  # a delimiter that no text holds: quotes still work, and nothing is split
AFTER_LABEL = "the first space"

_HEADER_LINES = 30
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"\s*')
_QUOTED_NAMES = re.compile(r'"[\w. ]+"(?:([ \t,;|])"[\w. ]+")*\s*')


class _Fit(NamedTuple):
    """How well a delimiter splits a file. The better fit is the greater."""

    named: bool  # it gives a header with a usual name
    score: float
    even: float  # the share of rows that have the commonest width
    tight: float  # the share on which no space follows it, as one does in a sentence


def find_delimiter(
    sample: list[str], name: str, options: TableOptions, *, labelled: bool, plain: bool
) -> str:
    """Choose by the header's names, then by even rows, then by not looking like punctuation."""
    if options.delimiter == " " and labelled:
        return _split_at_spaces(sample, options)
    if options.delimiter:
        return options.delimiter
    if options.quotes is not False and _is_quoted_at_spaces(sample):
        return " "
    tables = {each: _rows(sample, each, options) for each in DELIMITERS}
    fits = {
        each: _fit(rows, options, labelled)
        for each, rows in tables.items()
        if any(len(row) > 1 for row in rows)
        and (not plain or each == "\t" or _is_surely_table(rows, options))
    }
    if not fits and labelled:
        return AFTER_LABEL if start_with_labels(sample) else ","
    if not fits:
        return ONE_COLUMN
    best = max(fits, key=fits.__getitem__)
    named, _, even, tight = fits[best]
    if not named:
        if starts_with_name(sample, options) and (tight < 0.8 or not labelled):
            return ONE_COLUMN
        # A list of sentences has commas too, but on some lines only, or with a space after them.
        if not labelled and min(even, tight) < 0.8:
            return ONE_COLUMN
        is_table = min(even, tight) >= 0.8 or (even >= 0.5 and _has_labels(tables[best]))
        if labelled and not is_table and start_with_labels(sample):
            return AFTER_LABEL
        if even < 0.5:
            raise InputError(
                f"{name} does not split into even columns at tabs, commas, semicolons or bars. "
                "Give each row a text and a label, or set delimiter to the character between them: "
                "to space, if each line is a label and then the text."
            )
    rivals = [DELIMITERS[other] for other in fits if fits[other] == fits[best]]
    if len(rivals) > 1 and best != "\t":
        raise InputError(
            f"{name} splits equally well at {' and at '.join(rivals)}. Set delimiter to the one "
            "that separates its columns."
        )
    return best


def _split_at_spaces(sample: list[str], options: TableOptions) -> str:
    """Say what a delimiter of a space means: the first alone, unless the lines are a table."""
    is_table = _is_quoted_at_spaces(sample) or len(set(map(len, _rows(sample, " ", options)))) == 1
    return " " if is_table else AFTER_LABEL


def _rows(sample: list[str], delimiter: str, options: TableOptions) -> list[list[str]]:
    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(sample, delimiter=delimiter, quoting=quoting)
    return [row for row in reader if "".join(row).strip()]


def _fit(rows: list[list[str]], options: TableOptions, labelled: bool) -> _Fit:
    split = [index for index, row in enumerate(rows) if len(row) > 1]
    named = any(
        _is_header(rows[index], options) and (labelled or _heads_table(rows, index, options))
        for index in split[:_HEADER_LINES]
    )
    even = max(Counter(len(rows[index]) for index in split).values()) / len(rows)
    tight = sum(not rows[index][1].startswith(" ") for index in split) / len(split)
    return _Fit(named, even * (1 + tight) / 2, even, tight)


def _is_header(row: list[str], options: TableOptions) -> bool:
    folded = [fold(cell.strip(' "')) for cell in row]
    named = not (USUAL_NAMES | options.names).isdisjoint(folded)
    return named and all(len(cell.split()) <= 3 for cell in folded)


def _heads_table(rows: list[list[str]], index: int, options: TableOptions) -> bool:
    """Tell a header from one text among others, such as ``Review | Great phone``."""
    header, below = rows[index], rows[index + 1 :]
    sure = known_names(header, options.names) > 1
    if sure and index == 0:
        return True
    if not sure and (options.header is False or [*map(fold, rows[0])] == ["text"]):
        return False
    filled = [len(row) > 1 for row in below]
    return mean(filled) > 0.5 if filled else index == 0 and not header[1].startswith(" ")


def _is_surely_table(rows: list[list[str]], options: TableOptions) -> bool:
    """Ask more of punctuation in a file of plain lines: a clear header, or very regular cells."""
    for index, row in enumerate(rows[:_HEADER_LINES]):
        if _is_header(row, options) and known_names(row, options.names) > 1:
            below = [len(other) >= len(row) for other in rows[index + 1 :]]
            return index == 0 or (len(below) > index and mean(below) >= 0.9)
    body = rows[1:] if len(rows) > 3 and len(rows[0]) == 1 else rows  # past a title
    widths = Counter(len(row) for row in body if len(row) > 1 and row[1][:1].strip())
    return max(widths.values(), default=0) >= 0.9 * len(body)


def _has_labels(rows: list[list[str]]) -> bool:
    """Say whether every row ends in a single word, or cells of different rows repeat."""
    if all(len(row) > 1 and len(row[-1].split()) == 1 for row in rows):
        return True
    distinct = {tuple(row) for row in rows if len(row) > 1}
    return any(len({row[at] for row in distinct}) <= 0.8 * len(distinct) for at in (0, 1, -1))


def starts_with_name(sample: list[str], options: TableOptions) -> bool:
    """Say whether the first line is the header of a single column."""
    first = fold(next((line for line in sample if line.strip()), "").strip('"\n'))
    return options.header is not False and first in ANY_TEXT_NAME | options.names


def _is_quoted_at_spaces(sample: list[str]) -> bool:
    """Recognise what R's ``write.table`` writes when it is given no separator."""
    if len(sample) < 2 or not (names := _QUOTED_NAMES.fullmatch(sample[0])):
        return False
    if names[1] is None:  # a single column, and the rows' names
        return sample[1].startswith('"1" "')
    return names[1] == " " and bool(re.search(r'" |\w "', sample[1]))


def escapes_quotes(sample: list[str]) -> bool:
    """Say whether a quote in a cell has a backslash before it, as ``write.table`` puts one."""
    if len(sample) < 2 or not (names := _QUOTED_NAMES.fullmatch(sample[0])):
        return False
    ends = [len(re.findall(r'(?<!")"[ \t,;|]', line)) for line in sample[:2]]  # of quoted cells
    return names[1] == " " or (sample[1].startswith('"1"') and ends[1] > ends[0])


def quoted_by_program(sample: list[str], lines: Iterable[str]) -> bool:
    """Say whether a program put the quotes in a single column: round all cells, or where needed.

    Args:
        sample: The first lines.
        lines: Those in which a quote that is not the program's would show.
    """
    first = [_QUOTED_CELL.fullmatch(line) for line in sample if line.strip()]
    if len(first) > 1 and all(first):
        return True
    needed = (_is_quoted_for_a_reason(line) for line in lines if '"' in line)
    return next(needed, False) and all(needed)


def _is_quoted_for_a_reason(line: str) -> bool:
    cell = _QUOTED_CELL.fullmatch(line)
    return bool(cell and re.search(r'^$|[,;\t"]', cell[1]))
