"""CSV and its relatives: which character separates the cells, and what the quotes mean."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any

from lightning_ext._core import InputError
from lightning_ext.data._column_names import ANY_TEXT_NAME, USUAL_NAMES, fold
from lightning_ext.data._formats._files import read_lines
from lightning_ext.data._formats._table import Row, Table
from lightning_ext.data._limits import MAX_CELL_LENGTH
from lightning_ext.data._options import TableOptions

_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_ONE_COLUMN = "\x1f"  # a delimiter that no text holds: quotes still work, and nothing is split
_SAMPLE_LINES = 300
_HEADER_LINES = 30


@contextmanager
def delimited_table(
    text: IO[str], name: str, options: TableOptions, *, labelled: bool
) -> Iterator[Table]:
    """Read lines of text as a table, which may have a single column unless it is ``labelled``."""
    previous_limit = csv.field_size_limit(MAX_CELL_LENGTH)  # the setting is the whole process's
    try:
        # Long lines lose their middle, which keeps the cells at both ends and the quotes by them.
        sample = [
            line if len(line) < 3000 else line[:1500] + line[-1500:]
            for line in islice(read_lines(text, name), _SAMPLE_LINES)
        ]
        declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n', "".join(sample[:1]), re.IGNORECASE)
        delimiter = options.delimiter or (
            declared[1] if declared else _find_delimiter(sample, name, options, labelled)
        )
        skipped = int(bool(declared))
        lines = islice(read_lines(text, name), skipped, None)
        if options.quotes is False:
            rows: Iterator[Row] = enumerate(
                (_split_plainly(line, delimiter) for line in lines), skipped + 1
            )
        else:
            rows = _split(lines, skipped, delimiter, name)
        form = "one column" if delimiter == _ONE_COLUMN else _DELIMITERS.get(delimiter, delimiter)
        yield Table(name, rows, delimiter=delimiter, form=form)
    finally:
        csv.field_size_limit(previous_limit)


def _find_delimiter(sample: list[str], name: str, options: TableOptions, labelled: bool) -> str:
    """Choose by the header's names, then by even rows, then by not looking like punctuation."""
    names = USUAL_NAMES | options.names
    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    scores = {}
    for delimiter in _DELIMITERS:
        reader = csv.reader(sample, delimiter=delimiter, quoting=quoting)
        rows = [row for row in reader if "".join(row).strip()]
        split = [row for row in rows if len(row) > 1]
        if split:
            named = any(_is_header(row, names) for row in split[:_HEADER_LINES])
            even = max(Counter(map(len, split)).values()) / len(rows)
            tight = sum(not row[1].startswith(" ") for row in split) / len(split)
            scores[delimiter] = (named, even * (1 + tight) / 2, even, tight)
    if not scores:
        return "," if labelled else _ONE_COLUMN
    best = max(scores, key=scores.__getitem__)
    named, _, even, tight = scores[best]
    first_line = fold(next(line for line in sample if line.strip()))
    if not named and first_line in ANY_TEXT_NAME | options.names and (tight < 0.8 or not labelled):
        return _ONE_COLUMN  # its header is one name
    # A list of sentences has commas too, but on some lines only, or with a space after them.
    if not labelled and not named and min(even, tight) < 0.8:
        return _ONE_COLUMN
    if not named and even < 0.5:
        raise InputError(
            f"{name} does not split into even columns at tabs, commas, semicolons or bars. Give "
            "each row a text and a label, or set delimiter to the character between them."
        )
    rivals = [_DELIMITERS[other] for other in scores if scores[other] == scores[best]]
    if len(rivals) > 1 and best != "\t":
        raise InputError(
            f"{name} splits equally well at {' and at '.join(rivals)}. Set delimiter to the one "
            "that separates its columns."
        )
    return best


def _is_header(row: list[str], names: set[str]) -> bool:
    folded = [fold(cell.strip(' "')) for cell in row]
    return not names.isdisjoint(folded) and all(len(cell.split()) <= 3 for cell in folded)


def _split(lines: Iterable[str], skipped: int, delimiter: str, name: str) -> Iterator[Row]:
    """Yield each row with the line on which it starts."""
    line = ""
    # The reader is strict, since a lenient one takes the rest of the file into an unclosed quote.
    # The empty last line makes such a quote span two lines even if it is in the last row.
    remembered = (line := each for each in chain(lines, [""]))
    reader = csv.reader(remembered, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        start = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except csv.Error as error:
            where = f"{name}, line {start}"
            if skipped + reader.line_num > start:
                raise _unclosed_quote(where) from None
            if "limit" in str(error):
                raise InputError(
                    f"{where}: a cell is longer than the limit of {MAX_CELL_LENGTH:,} characters. "
                    "Shorten it."
                ) from None
            cells = _split_loosely(line, delimiter, where)
        if not line:
            return
        yield start, cells


def _split_plainly(line: str, delimiter: str) -> list[str]:
    return line.removesuffix("\n").split(delimiter) if line != "\n" else []


def _split_loosely(line: str, delimiter: str, where: str) -> list[str]:
    """Split a line on which text follows a closing quote, if it has one sensible reading."""
    unpadded = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    for repaired in (unpadded, unpadded.replace('\\"', '""')):
        try:
            return next(
                csv.reader([repaired], delimiter=delimiter, strict=True, skipinitialspace=True)
            )
        except csv.Error:
            continue
    cells = _split_plainly(line, delimiter)
    if delimiter in ("\t", _ONE_COLUMN) or all(cell.count('"') % 2 == 0 for cell in cells):
        return cells  # the quotes are part of the text: "Jaws" is a fine film
    raise _unclosed_quote(where)


def _unclosed_quote(where: str) -> InputError:
    return InputError(
        f"{where}: a quote opens and is not closed at the end of its cell. Put the whole cell in "
        'quotes and double each quote inside it (""), or set quotes to false if every quote in '
        "the file is part of a text."
    )
