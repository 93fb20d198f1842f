"""CSV and its relatives: lines of text, split into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO

from lightning_ext._core import InputError
from lightning_ext.data._formats._dialect import (
    AFTER_LABEL,
    DELIMITERS,
    ONE_COLUMN,
    escapes_quotes,
    find_delimiter,
    quoted_by_program,
    starts_with_name,
)
from lightning_ext.data._formats._files import read_lines
from lightning_ext.data._formats._label_lines import label_line_table, report_ordinary_words
from lightning_ext.data._formats._table import Row, Table
from lightning_ext.data._limits import MAX_CELL_LENGTH
from lightning_ext.data._options import TableOptions

_FORMS = DELIMITERS | {ONE_COLUMN: "one column", " ": "spaces"}
_NAMED_AS_TABLE = re.compile(r"\.(csv|tsv|tab|psv)(\.gz|\.zip)?$", re.IGNORECASE)
_LIMIT = f"the limit of {MAX_CELL_LENGTH:,} characters"
_SAMPLE_LINES = 300


@contextmanager
def delimited_table(
    text: IO[str], name: str, options: TableOptions, *, labelled: bool
) -> Iterator[Table]:
    """Read lines of text as a table, which may have a single column unless it is ``labelled``."""
    previous_limit = csv.field_size_limit(MAX_CELL_LENGTH)  # the setting is the whole process's
    try:
        yield _table(text, name, options, labelled)
    finally:
        csv.field_size_limit(previous_limit)


def _table(text: IO[str], name: str, options: TableOptions, labelled: bool) -> Table:
    # Long lines lose their middle, which keeps the cells at both ends and the quotes by them.
    sample = [
        line if len(line) < 3000 else line[:1500] + line[-1500:]
        for line in islice(read_lines(text, name), _SAMPLE_LINES)
    ]
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n', "".join(sample[:1]), re.IGNORECASE)
    plain = not (labelled or declared or _NAMED_AS_TABLE.search(name))
    if declared:
        delimiter = options.delimiter or declared[1]
    else:
        delimiter = find_delimiter(sample, name, options, labelled=labelled, plain=plain)
    if delimiter == AFTER_LABEL:
        if not options.delimiter:
            report_ordinary_words(sample, name)
        return label_line_table(read_lines(text, name), name, options.header)

    quotes, trusted = options.quotes, options.quotes is True
    if delimiter == ONE_COLUMN and quotes is None:
        if plain and not (options.header or starts_with_name(sample, options)):
            quotes = quoted_by_program(sample, read_lines(text, name))  # each line is a text
        trusted = quoted_by_program(sample, (line for line in sample if line.count('"') != 1))

    skipped, spanning = int(bool(declared)), list[Row]()
    lines: Iterable[str] = islice(read_lines(text, name), skipped, None)
    if quotes is False:
        rows: Iterator[Row] = enumerate(
            (_split_plainly(line, delimiter) for line in lines), skipped + 1
        )
    else:
        if escapes_quotes(sample):
            lines = (line.replace('\\"', '""') for line in lines)
        rows = _split(lines, skipped, delimiter, name, [] if trusted else spanning)
    form = _FORMS.get(delimiter, delimiter)
    return Table(name, rows, delimiter=delimiter, form=form, plain=plain, spanning=spanning)


def _split(
    lines: Iterable[str], skipped: int, delimiter: str, name: str, spanning: list[Row]
) -> Iterator[Row]:
    """Yield each row with the line on which it starts. Add those of several to ``spanning``."""
    line = ""
    # The reader is strict, since a lenient one takes the rest of the file into an unclosed quote.
    # The empty last line makes such a quote span two lines even if it is in the last row.
    remembered = (line := each for each in chain(lines, [""]))
    reader = csv.reader(remembered, delimiter=delimiter, strict=True, skipinitialspace=True)
    end = skipped
    while True:
        start = end + 1
        try:
            cells = next(reader)
        except csv.Error as error:
            where, too_long = f"{name}, line {start}", "limit" in str(error)
            if skipped + reader.line_num > start:
                raise _unclosed_quote(where, too_long) from None
            if too_long:
                raise InputError(f"{where}: a cell is longer than {_LIMIT}. Shorten it.") from None
            cells = _split_loosely(line, delimiter, where)
        if not line:
            return
        if (end := skipped + reader.line_num) > start:
            spanning.append((start, cells))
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
    if delimiter in ("\t", ONE_COLUMN) or all(cell.count('"') % 2 == 0 for cell in cells):
        return cells  # the quotes are part of the text: "Jaws" is a fine film
    raise _unclosed_quote(where)


def _unclosed_quote(where: str, too_long: bool = False) -> InputError:
    when = f"within {_LIMIT}. If the text is that long, shorten it" if too_long else None
    return InputError(
        f"{where}: a quote opens and is not closed {when or 'at the end of its cell'}. Put the "
        'whole cell in quotes and double each quote inside it (""), or set quotes to false if '
        "every quote in the file is part of a text."
    )
