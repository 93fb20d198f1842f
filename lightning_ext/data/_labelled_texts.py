"""Texts and their labels, from any table."""

from collections.abc import Iterator

from lightning_ext._core import InputError
from lightning_ext.data._cells import preview
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._records import LateFieldError, class_names
from lightning_ext.data._formats._sources import Source, as_path, open_table
from lightning_ext.data._formats._table import Table
from lightning_ext.data._guessing._layout import Layout, lay_out
from lightning_ext.data._guessing._picking import Picked, picked, report_swallowed_rows
from lightning_ext.data._notices import Position, counted, inform, progress, warn
from lightning_ext.data._options import TableOptions


def read_labelled_texts(
    path: Source,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    quotes: bool | None = None,
) -> list[tuple[str, str]]:
    """Return a file's ``(text, label)`` pairs, as ``TextClassificationData`` reads them.

    The arguments are that class's. Rows with no text or no label are left out, with a warning.

    Example:
        >>> read_labelled_texts({"Label": [1.0, 0], "Review": ["Good, really ", "NA"]})
        [('Good, really', '1'), ('NA', '0')]
    """
    options = TableOptions(text_column, label_column, header, delimiter, encoding, sheet, quotes)
    examples, _ = read_texts(path, str(as_path(path) or "The data"), options, labelled=True)
    return list(zip(examples.inputs, examples.labels, strict=True))


def read_texts(
    source: Source, name: str, options: TableOptions, *, labelled: bool
) -> tuple[Examples, Layout]:
    """Read the labelled rows or, to classify them, every row's text."""
    source = list(source) if isinstance(source, Iterator) else source
    late: list[str] = []
    while True:  # starting again in the rare case is cheaper than always reading twice
        try:
            with open_table(source, name, options, labelled=labelled, late=late) as table:
                return _read_table(table, source, options, labelled)
        except LateFieldError as error:
            late += error.args


def _read_table(
    table: Table, source: Source, options: TableOptions, labelled: bool
) -> tuple[Examples, Layout]:
    name = table.name
    layout, rows = lay_out(table, options, labelled)
    examples = Examples(name, table.unit)
    rows = iter(progress(rows, f"Reading {name}"))
    if layout.label:
        examples.class_names = class_names(source, layout.label.name)
        _take_labelled(picked(rows, table, layout), examples, table, layout)
    else:
        _take_all(picked(rows, table, layout), examples, table, layout.width == 1)
    report_swallowed_rows(table, examples.classes)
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


def _take_labelled(
    rows: Iterator[Picked], examples: Examples, table: Table, layout: Layout
) -> None:
    header = (layout.text.name or "text", (layout.label and layout.label.name) or "label")
    lacking: dict[str, list[Position]] = {"text": [], "label": []}
    for number, text, cell, cells in rows:
        if not text:
            if any(map(preview, cells)) or table.columns is not None:
                lacking["text"].append(number)
        elif text == header[0] and preview(cell) == header[1] and table.columns is None:
            continue  # files that were joined repeat their header
        elif label := examples.label(cell, number):
            examples.inputs.append(text)
            examples.labels.append(label)
            examples.positions.append(number)
        else:
            lacking["label"].append(number)
    for what, numbers in lacking.items():
        if numbers and examples.inputs:
            warn(
                f"{table.name}: left out {counted(len(numbers), 'row')} with no {what} "
                f"({examples.at(numbers)})."
            )
    examples.report_case_twins()


def _take_all(rows: Iterator[Picked], examples: Examples, table: Table, one_column: bool) -> None:
    """Keep rows with no text, so that predictions can be pasted beside the input."""
    blank: list[Position] = []
    pending: list[Position] = []  # empty rows, which count only if something follows them
    for number, text, _, cells in rows:
        if not text and table.columns is None and not any(map(preview, cells)):
            if cells or one_column or not table.delimiter:
                pending.append(number)
            if not (one_column and cells):  # a lone "" was written on purpose
                continue
        elif not text:
            pending.append(number)
        if pending:
            examples.inputs += [""] * len(pending)
            examples.positions += pending
            blank += pending
            pending.clear()
        if text:
            examples.inputs.append(text)
            examples.positions.append(number)
    if blank:
        warn(
            f"{table.name} has {counted(len(blank), 'row')} with no text ({examples.at(blank)}). "
            "Each keeps its place in the predictions."
        )
