"""Texts and their labels, from any table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lightning_ext._errors import InputError
from lightning_ext.data._cells import SAMPLE_ROWS, CellError, Row, Table, cell_text, preview
from lightning_ext.data._columns import Column, choose_columns
from lightning_ext.data._examples import Examples
from lightning_ext.data._header import find_header
from lightning_ext.data._notices import counted, inform, progress, shown, warn
from lightning_ext.data._options import TableOptions
from lightning_ext.data._tables import Source, as_path, open_table

_Picked = tuple[int, str, Any, Sequence[Any]]


@dataclass(frozen=True)
class Layout:
    """Where a table's examples are.

    Attributes:
        text: The text's column.
        label: The label's, unless the table is to be classified.
        width: How many cells a row may fill.
        header: The number of the row that names the columns, if one does.
    """

    text: Column
    label: Column | None
    width: int
    header: int | None


def read_labelled_texts(
    path: Source,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[tuple[str, str]]:
    """Return a file's ``(text, label)`` pairs, as ``TextClassificationData`` reads them.

    The arguments are that class's. Rows with no text or no label are left out, with a warning.

    Example:
        >>> read_labelled_texts({"Label": [1.0, 0], "Review": ["Good, really ", "NA"]})
        [('Good, really', '1'), ('NA', '0')]
    """
    options = TableOptions(text_column, label_column, header, delimiter, encoding, sheet)
    examples, _ = read_texts(path, str(as_path(path) or "The data"), options, labelled=True)
    return list(zip(examples.inputs, examples.labels, strict=True))


def read_texts(
    source: Source, name: str, options: TableOptions, *, labelled: bool
) -> tuple[Examples, Layout]:
    """Read the labelled rows or, to classify them, every row's text."""
    with open_table(source, name, options, labelled=labelled) as table:
        layout, rows = _lay_out(table, options, labelled)
        examples = Examples(name, table.unit)
        rows = iter(progress(rows, f"Reading {name}"))
        if labelled:
            _take_labelled(_picked(rows, table, layout), examples, table, layout)
        else:
            _take_all(_picked(rows, table, layout), examples, table)
    if not examples.inputs:
        wanted = f"text in {layout.text}" + f" and a label in {layout.label}" * labelled
        raise InputError(f"{name} has no row with {wanted}. Add some, or choose other columns.")
    header = f"header on {table.unit} {layout.header}" if layout.header else "no header"
    form = ", ".join(filter(None, [table.form, header * (table.columns is None)]))
    labels = f", label from {layout.label} ({counted(len(examples.classes), 'class')})"
    inform(
        f"{name}{f' ({form})' * bool(form)}: {counted(len(examples.inputs), 'row')}, "
        f"text from {layout.text}{labels * labelled}."
    )
    return examples, layout


def _lay_out(table: Table, options: TableOptions, labelled: bool) -> tuple[Layout, Iterator[Row]]:
    """Judge a table by its first rows. Return its layout, and the rows below its header."""
    first: list[Row] = []
    filled: list[tuple[int, list[str]]] = []  # an index into `first`, and that row's previews
    for number, cells in table.rows:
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
    for number, cells in first:  # a split text would otherwise be blamed on the columns
        _check_width(number, cells, table, allowed)
    text, label = choose_columns(columns, table.name, options, labelled=labelled)
    return Layout(text, label, allowed, header_number), chain(first, table.rows)


def _usual_width(rows: list[list[str]]) -> int:
    widths = sorted(map(len, rows))
    return max(widths[(len(widths) - 1) // 2], min(2, widths[-1]))


def _check_width(number: int, cells: Sequence[Any], table: Table, width: int) -> None:
    if table.delimiter and any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{table.name}, line {number}: there are {len(cells)} cells, but the table has "
            f"{counted(width, 'column')}: {shown(cells, 100)}. Put quotes around a text that holds "
            f"{table.delimiter!r}, name the extra column in the header, or set delimiter."
        )


def _picked(rows: Iterator[Row], table: Table, layout: Layout) -> Iterator[_Picked]:
    """Yield each row's number, its text, its label's cell, and all of its cells."""
    text_at = layout.text.index
    label_at = layout.label.index if layout.label else text_at
    for number, cells in rows:
        size = len(cells)
        if size > layout.width:
            _check_width(number, cells, table, layout.width)
        try:
            text = cell_text(cells[text_at]) if text_at < size else ""
        except CellError as error:
            raise error.at(table.name, table.unit, number) from None
        yield number, text, cells[label_at] if label_at < size else None, cells


def _take_labelled(
    rows: Iterator[_Picked], examples: Examples, table: Table, layout: Layout
) -> None:
    header = (layout.text.name or "text", (layout.label and layout.label.name) or "label")
    lacking: dict[str, list[int]] = {"text": [], "label": []}
    multiline = []
    for number, text, cell, cells in rows:
        if not text:
            if any(map(preview, cells)) or table.columns is not None:
                lacking["text"].append(number)
        elif text == header[0] and preview(cell) == header[1] and table.columns is None:
            continue  # files that were joined repeat their header
        elif label := examples.label(cell, number):
            examples.inputs.append(text)
            examples.labels.append(label)
            if "\n" in text:
                multiline.append((number, text))
        else:
            lacking["label"].append(number)
    for what, numbers in lacking.items():
        if numbers and examples.inputs:
            warn(
                f"{table.name}: left out {counted(len(numbers), 'row')} with no {what} "
                f"({examples.at(numbers)})."
            )
    if table.delimiter:
        _report_swallowed_rows(multiline, examples, table.delimiter)
    examples.report_case_twins()


def _report_swallowed_rows(texts: list[tuple[int, str]], examples: Examples, mark: str) -> None:
    """Warn of two stray quotes, which are valid CSV and make one text of the rows between them."""
    numbers = []
    for number, text in texts:
        first, second = (line.split(mark) for line in text.split("\n", 2)[:2])
        if any(cell in examples.classes for cell in first[1:] + second[:-1]):
            numbers.append(number)
    if numbers:
        warn(
            f"{examples.source}, {examples.at(numbers)}: a quoted text spans lines that look like "
            'rows of their own. If its opening quote is part of the text, write it as """.'
        )


def _take_all(rows: Iterator[_Picked], examples: Examples, table: Table) -> None:
    """Keep rows with no text, so that predictions can be pasted beside the input."""
    blank: list[int] = []
    pending: list[int] = []  # empty rows, which count only if something follows them
    one_column = table.form.endswith("one column")
    for number, text, _, cells in rows:
        if not text and table.columns is None and not any(map(preview, cells)):
            if cells or one_column or not table.delimiter:
                pending.append(number)
            if not (one_column and cells):  # a lone "" was written on purpose
                continue
        elif not text:
            pending.append(number)
        examples.inputs += [""] * len(pending)
        blank += pending
        pending.clear()
        if text:
            examples.inputs.append(text)
    if blank:
        warn(
            f"{table.name} has {counted(len(blank), 'row')} with no text ({examples.at(blank)}). "
            "Each keeps its place in the predictions."
        )
