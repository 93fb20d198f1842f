"""Which of a model's outputs each of a source's label columns belongs to."""

from collections.abc import Sequence

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold
from lightning_ext.data._examples import Examples, unnamed_columns
from lightning_ext.data._notices import counted, listed, shown, warn
from lightning_ext.text import TaskName


def column_indices(examples: Examples, labels: Sequence[str], task: TaskName) -> list[int]:
    """Match the columns to ``labels`` by name or, where either side has no names, by position."""
    columns, source = examples.columns, examples.source
    indices = {fold(name): index for index, name in enumerate(labels)}
    indices |= {name: index for index, name in enumerate(labels)}
    found = [indices.get(name, indices.get(fold(name))) for name in examples.column_names(task)]
    known = listed(list(map(shown, labels)), 10)
    unnamed = not any(columns) or (None in found and labels == unnamed_columns(len(labels), task))
    if len(columns) == len(labels) and (unnamed or found == [None]):
        if not unnamed:
            warn(f"{source} has no column {known}, so {shown(columns[0])} is read in its place.")
        return list(range(len(labels)))
    if not any(columns):
        raise InputError(
            f"{source} has {counted(len(columns), 'value')} in each row, but the model has "
            f"{len(labels)}: {known}. Give the same ones in that order, or name the columns."
        )
    matched = [index for index in found if index is not None]
    if unseen := [shown(name) for name, at in zip(columns, found, strict=True) if at is None]:
        raise InputError(
            f"{source} has {counted(len(unseen), 'label column')} never seen in training: "
            f"{listed(unseen)}. The model knows {known}. Rename them, or set label_column."
        )
    if absent := [shown(labels[index]) for index in sorted({*range(len(labels))} - {*matched})]:
        warn(f"{source} has no column for {listed(absent)}, so those targets count as unknown.")
    return matched
