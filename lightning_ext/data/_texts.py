"""Read labelled texts from a table, and doubt rows that seem meant for another task."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import (
    MULTILABEL,
    REGRESSOR,
    SEPARATORS,
    TAGGER,
    as_list,
    fold,
    is_missing,
    is_number,
    preview,
)
from lightning_ext.data._columns import flag_of
from lightning_ext.data._examples import Examples
from lightning_ext.data._layout import Layout, Picked, SwallowedRows, lay_out, picked
from lightning_ext.data._messages import (
    Position,
    Tally,
    at,
    counted,
    inform,
    listed,
    progress,
    shown,
    warn,
)
from lightning_ext.data._targets import ClassCodec, Codec
from lightning_ext.data.formats._files import decode, open_bytes, read_lines
from lightning_ext.data.formats._records import LateFieldError, class_names
from lightning_ext.data.formats._sources import Source, as_path, open_table
from lightning_ext.data.formats._table import SAMPLE_ROWS, Row, Table, TableOptions

_TAG = re.compile(r"O|[BIESLU]-\S+")
_TAGGED_RECORD = re.compile(r'"(tokens|words)"\s*:\s*\[.*tags"\s*:\s*\[')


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

    The arguments are that class's. Rows with no text or no label are skipped, with a warning.

    Example:
        >>> read_labelled_texts({"Label": [1.0, 0], "Review": ["Good, really ", "NA"]})
        [('Good, really', '1'), ('NA', '0')]
    """
    options = TableOptions(text_column, label_column, header, delimiter, encoding, sheet, quotes)
    examples, _ = read_texts(path, str(as_path(path) or "The data"), options, ClassCodec())
    return list(zip(examples.inputs, examples.labels, strict=True))


def read_texts(
    source: Source, name: str, options: TableOptions, task: Codec | None
) -> tuple[Examples, Layout]:
    """Read the rows that are labelled for a ``task`` or, with none, every row's text."""
    source = list(source) if isinstance(source, Iterator) else source
    late: list[str] = []
    while True:  # starting again in the rare case is cheaper than always reading twice
        try:
            with open_table(source, name, options, labelled=bool(task), late=late) as table:
                return _read_table(table, source, options, task)
        except LateFieldError as error:
            late += error.args


def _read_table(
    table: Table, source: Source, options: TableOptions, task: Codec | None
) -> tuple[Examples, Layout]:
    layout, rows = lay_out(table, options, task)
    if not task:
        ((examples, _),) = text_blocks(table, layout, rows, None)
        return examples, layout
    texts, labels, by_column = layout.chosen
    examples = Examples(table.name, table.unit, separator=options.label_separator)
    examples.class_names = class_names(source, labels[0].name)
    examples.columns = tuple(_name(c.name, table) for c in labels) if by_column else ()
    rows = iter(progress(rows, f"Reading {table.name}"))
    _take_labelled(picked(rows, table, layout), examples, table, layout, task)
    SwallowedRows(table, examples.classes).report()
    halves = Tally(_make_alike(examples, pairs=len(texts) == 2))
    label_from = (
        f", label from {listed(labels, 30)} ({task.summary(examples)})" if examples.inputs else ""
    )
    _conclude(table, layout, len(examples.inputs), halves, label_from)
    return examples, layout


def text_blocks(
    table: Table, layout: Layout, rows: Iterator[Row], size: int | None, kept: Sequence[int] = ()
) -> Iterator[tuple[Examples, list[tuple[Any, ...]]]]:
    """Yield every row's text, ``size`` at a time or all at once, and then report on them all.

    Beside the texts are each row's cells in the ``kept`` columns.
    """
    rows = iter(progress(rows, f"Reading {table.name}"))
    taken = _take_all(picked(rows, table, layout), table, layout.width == 1)
    swallowed, blank, halves = SwallowedRows(table), Tally(), Tally()
    count, pairs = 0, len(layout.chosen.texts) == 2
    while True:
        examples, beside = Examples(table.name, table.unit), list[tuple[Any, ...]]()
        for number, text, cells in islice(taken, size):
            examples.inputs.append(text)
            examples.positions.append(number)
            beside.append(tuple([cells[i] if i < len(cells) else None for i in kept]))
            if not text:
                blank.extend([number])
        if not beside:
            break
        halves.extend(_make_alike(examples, pairs=pairs))
        count, pairs = count + len(beside), examples.are_pairs
        swallowed.look()
        yield examples, beside
    if blank:
        warn(
            f"{table.name} has {counted(len(blank), 'row')} with no text ({examples.at(blank)}). "
            "Each keeps its place in the predictions."
        )
    swallowed.report()
    _conclude(table, layout, count, halves)


def _conclude(
    table: Table, layout: Layout, count: int, halves: Tally, label_from: str = ""
) -> None:
    """Say what was read, or refuse a table that gave nothing."""
    name, (texts, labels, _) = table.name, layout.chosen
    text_from = " and ".join(map(str, texts))
    if not count:
        wanted = f"text in {text_from}" + (f" and a label in {listed(labels)}" if labels else "")
        raise InputError(f"{name} has no row with {wanted}. Add some, or choose other columns.")
    if halves:
        warn(
            f"{name} has {counted(len(halves), 'pair')} with one text empty "
            f"({at(table.unit, halves)}). Each is kept."
        )
    header = f"header on {table.unit} {layout.header}" if layout.header else "no header"
    form = ", ".join(filter(None, [table.form, (header if table.columns is None else "")]))
    inform(
        f"{name}{f' ({form})' if form else ''}: {counted(count, 'row')}, "
        f"text from {text_from}{label_from}."
    )


def _name(column: str, table: Table) -> str:
    return column if fold(column) and not (table.bare and table.columns) else ""


def _make_alike(examples: Examples, *, pairs: bool) -> list[Position]:
    """Refuse pairs among single texts, and return where a pair lacks a side."""
    if not pairs and tuple not in set(map(type, examples.inputs)):
        return []
    halves = []
    for index, (text, number) in enumerate(zip(examples.inputs, examples.positions, strict=True)):
        if not text:
            examples.inputs[index] = ("", "")
        elif isinstance(text, str):
            raise InputError(
                f"{examples.source}, {examples.unit} {number}: found the one text {shown(text)}, "
                "but other rows have a pair. Give every row one text, or every row two."
            )
        elif not all(text):
            halves.append(number)
    return halves


def _take_labelled(
    rows: Iterator[Picked], examples: Examples, table: Table, layout: Layout, task: Codec
) -> None:
    texts, labels, by_column = layout.chosen
    text_names = tuple(column.name or "text" for column in texts)
    header = text_names if len(texts) == 2 else text_names[0], labels[0].name or "label"

    def is_header(text: object, cell: Any) -> bool:  # files that were joined repeat theirs
        if text != header[0] or table.columns is not None:
            return False
        return preview(cell[0] if by_column else cell) == header[1]

    first = list(islice(rows, SAMPLE_ROWS))
    sample = [cell for _, text, cell, _ in first if text and not is_header(text, cell)]
    read = task.reader(examples, sample, _name(labels[0].name, table))
    lacking: dict[str, list[Position]] = {"text": [], "label": []}
    for number, text, cell, cells in chain(first, rows):
        if not text:
            if any(map(preview, cells)) or table.columns is not None:
                lacking["text"].append(number)
        elif is_header(text, cell):
            continue
        elif label := read(cell, number):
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
    examples.report_case_variants()


def _take_all(
    rows: Iterator[Picked], table: Table, one_column: bool
) -> Iterator[tuple[Position, Any, Sequence[Any]]]:
    """Keep rows with no text, so that predictions can be pasted beside the input."""
    pending: list[Position] = []  # empty rows, which count only if something follows them
    for number, text, _, cells in rows:
        is_empty = not text and table.columns is None and not any(map(preview, cells))
        if is_empty and not (one_column and cells):  # a lone "" was written on purpose
            if cells or one_column or not table.delimiter:
                pending.append(number)
            continue
        if pending:
            yield from ((earlier, "", ()) for earlier in pending)
            pending.clear()
        yield number, text, cells


def check_classes(examples: Examples, layout: Layout, options: TableOptions, *, sure: bool) -> None:
    """Refuse ids as classes. Unless the task is ``sure``, warn of labels that suit another."""
    label, signs = layout.chosen.labels[0], label_signs(examples.classes)
    classes, rows = len(examples.classes), len(examples.labels)
    unique = classes > 0.8 * rows or classes > len(set(examples.inputs))
    if (classes >= 8 and unique) or examples.labels == examples.inputs:
        signs = signs or (f"For numbers, use {REGRESSOR}." if label.holds_numbers else "")
        raise InputError(
            f"{examples.source}: the label column, {label}, has {classes:,} different values in "
            f"{rows:,} rows ({listed(list(map(shown, examples.classes)), most=3)}), so it looks "
            "like an id or the text. Set label_column to the column that holds the classes. "
            f"{signs}".strip()
        )
    if options.label_column is None and label.holds_flags:
        flags = [column for column in layout.columns if column.holds_flags]
        if len(flags) > 2:
            signs = f"{listed(flags)} are 0/1 columns: for a label in each, use {MULTILABEL}."
    if not sure:
        report_signs(examples, signs)
    # These are most likely a typing slip, or a spreadsheet's row of totals.
    if lone := [name for name, rows in Counter(examples.labels).items() if rows == 1]:
        inform(f"Classes with a single row, which is kept for training: {examples.located(lone)}.")


def report_totals(examples: Examples) -> None:
    """Warn if the last row's numbers are the sums of the others, as in a spreadsheet."""
    *rows, last = examples.labels
    if len(rows) >= 5 and np.any(last) and np.allclose(np.nansum(rows, 0), last, rtol=1e-6):
        warn(
            f"{examples.source}, {examples.at(examples.positions[-1:])}: the numbers are the sums "
            "of the rows above. If that is a row of totals, remove it."
        )


def report_signs(examples: Examples, signs: str) -> None:
    """Warn of the signs of another task, if there are any."""
    if signs:
        warn(
            f"{examples.source} was read as {counted(len(examples.classes), 'class')}, one a "
            f'row. {signs} If classes are meant, give the data task="multiclass".'
        )


def report_second_text(examples: Examples, layout: Layout, options: TableOptions) -> None:
    """Warn if the text is one side of a pair. A list of one column says that this is meant."""
    if examples.are_pairs or isinstance(options.text_column, tuple):
        return
    text = layout.text
    others = [c for c in layout.columns if c not in layout.chosen.labels and text.pairs_with(c)]
    if len(others) == 1:
        both = sorted([text, *others], key=lambda column: column.index)
        warn(
            f"{examples.source}: only {text} is read, but {others[0]} holds texts too. For pairs, "
            f"set {flag_of('text_column', both)}. If one is meant, give it as a list of one."
        )


def label_signs(classes: Collection[str]) -> str:
    """Say what else the classes look like, and how to train on that. It is empty if nothing."""
    signs = []
    if joined := _joined(classes):
        signs.append(f"Labels such as {_some(joined)} look like several each: use {MULTILABEL}.")
    numbers = [name for name in classes if is_number(name)]
    real = [name for name in numbers if not name.lstrip("+-").isdecimal()]
    words = [name for name in classes if not is_missing(name) and not is_number(name)]
    if len(real) >= 3 and len(words) <= len(numbers) / 20:
        signs.append(f"Labels such as {_some(real)} look like real numbers: use {REGRESSOR}.")
    return " ".join(signs)


def _some(names: list[str]) -> str:
    return listed(list(map(shown, names[:3])))


def _joined(classes: Collection[str]) -> list[str]:
    """Return the classes that are made of others. A name with a comma in it is not."""
    if lists := [name for name in classes if name[0] == "[" and len(as_list(name) or ()) > 1]:
        return lists
    for separator in SEPARATORS:
        split = {n: [p.strip() for p in n.split(separator)] for n in classes if separator in n}
        # A level of a hierarchy keeps its place. A label also comes first, or alone.
        first = {*classes, *(parts[0] for parts in split.values())}
        joined = [name for name, parts in split.items() if first.issuperset(parts)]
        if joined and len(joined) >= len(split) / 2:
            return joined
    return []


def tagging_signs(path: Path | None, encoding: str | None) -> str:
    """Say that a file holds a word and its tag on each line, if it does."""
    lines: list[str] = []
    if path is not None and path.is_file():
        with (
            suppress(InputError),
            open_bytes(path) as stream,
            decode(stream, str(path), encoding) as text,
        ):
            lines = list(islice(read_lines(text, str(path)), 300))
    rows = [line.split() for line in lines if not line.startswith("# ")]
    words = [row for row in rows if row]
    even = bool(words) and sum(len(row) == len(words[-1]) > 1 for row in words) >= 0.95 * len(words)
    breaks = sum(bool(row) and not after for row, after in pairwise(rows))
    tags = [cell for row in words for cell in {row[0], row[-1]} if _TAG.fullmatch(cell)]
    marked = len(tags) >= 0.9 * len(words) and "O" in tags and len(set(tags)) > 1
    in_sentences = max(3, len(words) / 60) <= breaks <= len(words) / 3
    if (even and (marked or in_sentences)) or (lines and _TAGGED_RECORD.search(lines[0][:5000])):
        return f"It looks like sentences with a tag for each word: use {TAGGER}."
    return ""
