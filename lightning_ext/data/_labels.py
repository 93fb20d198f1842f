"""From a row's cell to its label: one class, a set of labels, or numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import (
    MULTILABEL,
    REGRESSOR,
    SEPARATORS,
    CellError,
    as_list,
    cell_text,
    decimal_mark,
    flag,
    is_flag,
    is_list,
    number,
    preview,
)
from lightning_ext.data._examples import Examples
from lightning_ext.data._messages import Position, shown
from lightning_ext.data.formats._delimited import PREFIX

Reader = Callable[[Any, Position], Any]


_REMEMBERED = 10_000  # different cells


class SeveralLabelsError(InputError):
    """A row has several labels, and was being read as having one class."""


class LabelSet(NamedTuple):
    """The labels that apply to a row, and those of which that is not known."""

    present: tuple[str, ...]
    unknown: tuple[str, ...] = ()


def class_reader(examples: Examples, sample: Sequence[Any], name: str) -> Reader:
    """Read one class from each cell."""
    return partial(_one_class, examples)


def label_set_reader(examples: Examples, sample: Sequence[Any], name: str) -> Reader:
    """Read a `LabelSet` from names, or from a flag for each column."""
    examples.columns = examples.columns or _columns_within(sample, examples, flags=True)
    return _located(_flags(examples) if examples.columns else _names(examples, sample), examples)


def number_reader(examples: Examples, sample: Sequence[Any], name: str) -> Reader:
    """Read a number for each column."""
    examples.columns = examples.columns or _columns_within(sample, examples, flags=False) or (name,)
    return _located(_numbers(examples, sample), examples)


def _located(read: Reader, examples: Examples) -> Reader:
    def located(cell: Any, position: Position) -> Any:
        try:
            return read(cell, position)
        except CellError as error:
            raise error.at(examples.source, examples.unit, position) from None

    return located


def _one_class(examples: Examples, cell: Any, position: Position) -> str:
    if type(cell) is not str and (isinstance(cell, Mapping | set) or len(as_list(cell) or ()) > 1):
        raise SeveralLabelsError(
            f"{examples.source}, {examples.unit} {position}: a cell holds {shown(cell)}, so the "
            f"row has several labels, but one value was expected. Keep one, or use {MULTILABEL}, "
            f"or for numbers {REGRESSOR}."
        )
    return examples.label(cell, position)


def _names(examples: Examples, sample: Sequence[Any]) -> Reader:
    has_lists = any(map(is_list, sample))  # then a lone text is one label, whatever it holds
    if not (examples.separator or has_lists):
        examples.separator = _separator(c for c in map(preview, sample) if c[:1] not in "[({")
    known: dict[str, LabelSet] = {}

    def read(cell: Any, position: Position) -> LabelSet:
        if type(cell) is str and cell in known:
            return known[cell]
        items = as_list(cell)
        if items is None and isinstance(cell, str):
            text = cell_text(cell)
            if not (examples.separator or has_lists):
                examples.separator = _separator([text])
            if text.startswith(PREFIX):
                items = [part.strip(SEPARATORS + " ") for part in text.split(PREFIX)]
            elif examples.separator:
                items = text.split(examples.separator)
        names = {examples.label(item, position) for item in ([cell] if items is None else items)}
        labels = LabelSet(tuple(sorted(names - {""})))
        if type(cell) is str:
            known[cell] = labels
        return labels

    return read


def _columns_within(sample: Sequence[Any], examples: Examples, *, flags: bool) -> tuple[str, ...]:
    """Return the names of the values in each cell, if the cells are the rows of a matrix."""
    if keys := [str(key) for cell in sample if isinstance(cell, Mapping) for key in cell]:
        return tuple(dict.fromkeys(keys))
    rows = []
    for cell in sample:
        with suppress(CellError):  # it is refused with its line later
            rows += [] if (row := as_list(cell)) is None else [row]
    if rows and flags:
        # Lists of label numbers differ in length, or hold more than 0 and 1.
        even = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
        listed = examples.class_names or any(isinstance(cell, set) for cell in sample)
        if listed or not even or not all(map(is_flag, {preview(v) for row in rows for v in row})):
            return ()
    return ("",) * len(rows[0]) if rows else ()


def _values(cell: Any, columns: Sequence[str]) -> Sequence[Any]:
    """Return one value for each column."""
    if isinstance(cell, Mapping):
        named = {str(key): value for key, value in cell.items()}
        if late := named.keys() - set(columns):
            raise CellError(f"the first rows lack {shown(min(late))}. Name it in the first row.")
        return [named.get(column) for column in columns]
    values = cell if type(cell) is list else as_list(cell)
    if not values:
        values = [cell] if preview(cell) and values is None else [None] * len(columns)
    if len(values) != len(columns):
        raise CellError(
            f"{shown(cell)} is {len(values)} long, but the first rows have {len(columns)} values. "
            "Give each row as many, with None or NaN where one is not known."
        )
    return values


def _by_column(parse: Callable[[Any], Any], columns: Sequence[str]) -> Callable[[Any], list[Any]]:
    """Return a function that parses each of a row's values, and names the column of a bad one."""
    known: dict[Any, Any] = {}

    def parsed(cell: Any) -> list[Any]:
        values = _values(cell, columns)
        with suppress(KeyError, TypeError):
            return [known[value] for value in values]
        row = []
        for column, value in zip(columns, values, strict=True):
            try:
                row.append(parse(value))
            except CellError as error:
                raise CellError(f"in {shown(column)}, {error}" if column else str(error)) from None
            if len(known) < _REMEMBERED and isinstance(value, str | int | float | None):
                known[value] = row[-1]
        return row

    return parsed


def _numbers(examples: Examples, sample: Sequence[Any]) -> Reader:
    values = (value for cell in sample for value in (cell if type(cell) is list else [cell]))
    mark = decimal_mark({preview(value) for value in values if isinstance(value, str)})
    parsed = _by_column(lambda value: number(value, mark), examples.columns)
    return lambda cell, _: tuple(parsed(cell))


def _flags(examples: Examples) -> Reader:
    names = [name or str(index) for index, name in enumerate(examples.columns)]
    parsed = _by_column(flag, examples.columns)

    def read(cell: Any, _: Position) -> LabelSet:
        marked = [pair for pair in zip(names, parsed(cell), strict=True) if pair[1] is not False]
        return LabelSet(
            tuple(name for name, value in marked if value),
            tuple(name for name, value in marked if value is None),
        )

    return read


def _separator(cells: Iterable[str]) -> str | None:
    """Return the separator that leaves the fewest labels, since another may be part of a name."""
    distinct = set(cells)
    used = [each for each in SEPARATORS if any(each in cell for cell in distinct)]

    def labels(separator: str) -> int:
        return len({part.strip() for cell in distinct for part in cell.split(separator)})

    return min(used, key=labels, default=None)
