"""What is refused, or warned of, in training rows that could be read."""

from collections import Counter

import numpy as np

from lightning_ext._core import InputError
from lightning_ext.data._examples import Examples
from lightning_ext.data._guessing._column import flag_of
from lightning_ext.data._guessing._layout import Layout
from lightning_ext.data._guessing._other_tasks import label_signs
from lightning_ext.data._notices import counted, inform, listed, shown, warn
from lightning_ext.data._options import TableOptions
from lightning_ext.data._values import MULTILABEL, REGRESSOR


def check_classes(examples: Examples, layout: Layout, options: TableOptions, *, sure: bool) -> None:
    """Refuse ids as classes. Unless the task is ``sure``, warn of labels that suit another."""
    label, signs = layout.chosen.labels[0], label_signs(examples.classes)
    classes, rows = len(examples.classes), len(examples.labels)
    unique = classes > 0.8 * rows or classes > len(set(examples.inputs))
    if (classes >= 8 and unique) or examples.labels == examples.inputs:
        signs = signs or f"For numbers, use {REGRESSOR}." * label.holds_numbers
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
