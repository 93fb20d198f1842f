"""Texts and their labels, from any table."""

from collections.abc import Iterator

from lightning_ext._core import InputError
from lightning_ext.data._cells import preview
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._sources import Source, as_path, open_table
from lightning_ext.data._formats._table import Table
from lightning_ext.data._guessing._layout import Layout, Picked, lay_out, picked
from lightning_ext.data._notices import counted, inform, progress, warn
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
    with open_table(source, name, options, labelled=labelled) as table:
        layout, rows = lay_out(table, options, labelled)
        examples = Examples(name, table.unit)
        rows = iter(progress(rows, f"Reading {name}"))
        if labelled:
            _take_labelled(picked(rows, table, layout), examples, table, layout)
        else:
            _take_all(picked(rows, table, layout), examples, table, layout.width == 1)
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


def _take_all(rows: Iterator[Picked], examples: Examples, table: Table, one_column: bool) -> None:
    """Keep rows with no text, so that predictions can be pasted beside the input."""
    blank: list[int] = []
    pending: list[int] = []  # empty rows, which count only if something follows them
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
