"""Examples as they were read, and how a cell becomes an example's label."""

import math
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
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
    label_name,
    number,
    preview,
)
from lightning_ext.data._messages import (
    MAX_CLASSES,
    Position,
    Tally,
    at,
    counted,
    listed,
    shown,
    warn,
)
from lightning_ext.data.formats._delimited import PREFIX
from lightning_ext.text import Piece, TaskName

Reader = Callable[[Any, Position], Any]

_REMEMBERED = 10_000  # different cells


def unnamed_columns(count: int, task: TaskName) -> tuple[str, ...]:
    """Return what label columns are called if their source does not say."""
    return ("value",) if (count, task) == (1, "regression") else tuple(map(str, range(count)))


@dataclass
class Examples:
    """One source's examples.

    Attributes:
        source: What messages call it.
        unit: What positions in it are called: a line, a row, a file.
        inputs: Texts, pairs of texts, lists of words, or arrays.
        labels: Beside each input its class, a list with one for each word, a ``LabelSet``, or a
            number for each of ``columns``. Empty if unlabelled.
        positions: Beside each input, where it starts in the source.
        word_positions: Beside each list of words, where each of them is.
        classes: Each label in the source, with the position at which it first appears.
        class_names: What the labels 0, 1, ... stand for, if the source says so.
        columns: If each label has a column, their names. Those of a matrix are empty.
        separator: What stands between several labels in one cell.
    """

    source: str
    unit: str = "line"
    inputs: list[Any] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    word_positions: list[Sequence[int]] = field(default_factory=list)
    classes: dict[str, Position] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    separator: str | None = None
    _names: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def are_pairs(self) -> bool:
        """Whether each input is two texts."""
        return bool(self.inputs) and isinstance(self.inputs[0], tuple)

    def column_names(self, task: TaskName) -> tuple[str, ...]:
        """Return ``columns``, with a name for each that has none."""
        spare = unnamed_columns(len(self.columns), task)
        return tuple(name or other for name, other in zip(self.columns, spare, strict=True))

    def label(self, cell: Any, position: Position) -> str:
        """Return a cell's label, empty if it has none, and note its class."""
        if type(cell) is str and cell in self._names:
            return self._names[cell]
        try:
            name = label_name(cell)
        except CellError as error:
            raise error.at(self.source, self.unit, position) from None
        if self.class_names and type(cell) is not str:
            name = self._name_of(name)
        name = self._names.setdefault(name, name)  # all rows of a class share one string
        if type(cell) is str:
            self._names[cell] = name
        if name:
            self.classes.setdefault(name, position)
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{self.source} has more classes than the limit of {MAX_CLASSES:,}. If its labels "
                f"are ids or texts (one is {shown(name)}), set label_column to another column. "
                f"For numbers use {REGRESSOR}, and for several labels in a cell {MULTILABEL}."
            )
        return name

    def _name_of(self, number: str) -> str:
        if number.isdecimal() and int(number) < len(self.class_names):
            return self.class_names[int(number)]
        return "" if number.startswith("-") else number  # -1 stands for no label

    def select(self, indices: Sequence[int]) -> "Examples":
        """Return some of the examples. ``classes`` still describes the whole source."""
        return replace(
            self,
            inputs=[self.inputs[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            positions=[self.positions[index] for index in indices],
            word_positions=[self.word_positions[i] for i in indices if self.word_positions],
        )

    def in_pieces(self, pieces: Sequence[Piece]) -> "Examples":
        """Return an example for each piece of a sentence."""
        return replace(
            self,
            inputs=[self.inputs[index][words] for index, words in pieces],
            labels=[self.labels[index][words] for index, words in pieces if self.labels],
            positions=[
                self.word_positions[index][words.start] if words.start else self.positions[index]
                for index, words in pieces
            ],
            word_positions=[self.word_positions[index][words] for index, words in pieces],
        )

    def fingerprint(self) -> int:
        """Return a checksum of the labels in their order, which is all that a split depends on."""
        labels = self.labels
        if self.class_names:  # a checkpoint may know the classes by their numbers alone
            numbers = {name: str(number) for number, name in enumerate(self.class_names)}
            labels = [
                [numbers.get(tag, tag) for tag in each]
                if isinstance(each, list)
                else numbers.get(each, each)
                for each in labels
            ]
        return zlib.crc32(repr(labels).encode("utf-8", "replace"))

    def at(self, positions: Sequence[Position] | Tally) -> str:
        """Name the first few of some positions: ``lines 4, 9``."""
        return at(self.unit, positions)

    def report_case_variants(self) -> None:
        """Warn of labels that differ only by case. They stay apart, as they may be meant to."""
        groups = defaultdict(list)
        for name in self.classes:
            groups[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
        variants = [name for group in groups.values() if len(group) > 1 for name in group]
        if variants:
            warn(
                f"{self.source} has labels that differ only by case, Unicode form or a full stop, "
                f"and each is a class of its own: {self.located(variants)}. If they mean the same, "
                "spell them alike."
            )

    def located(self, names: Iterable[str]) -> str:
        """Name the first few of some classes, each with where it first appears."""
        return listed([f"{shown(n)} ({self.unit} {self.classes[n]})" for n in names], most=6)


class SeveralLabelsError(InputError):
    """A row has several labels, and was being read as having one class."""


class LabelSet(NamedTuple):
    """The labels that apply to a row, and those of which that is not known."""

    present: tuple[str, ...]
    unknown: tuple[str, ...] = ()


def label_reader(task: TaskName, examples: Examples, sample: Sequence[Any], name: str) -> Reader:
    """Return a function from a row's cell and position to its label, which is empty if it has none.

    Args:
        task: The kind of label.
        examples: Those being read. If they have ``columns``, each cell is a list with a value for
            each. If not, the cells may turn out to be a matrix's rows, and ``columns`` is set.
        sample: The first cells.
        name: Their column's name, if it has one.
    """
    if task == "multiclass":
        return lambda cell, position: _one_class(examples, cell, position)
    examples.columns = examples.columns or _columns_within(sample, task, examples)
    if task == "regression":
        examples.columns = examples.columns or (name,)
        read = _numbers(examples, sample)
    else:
        read = _flags(examples) if examples.columns else _names(examples, sample)

    def located(cell: Any, position: Position) -> Any:
        try:
            return read(cell, position)
        except CellError as error:
            raise error.at(examples.source, examples.unit, position) from None

    return located


def summary(task: TaskName, examples: Examples) -> str:
    """Say in a few words what labels were read."""
    rows = examples.labels
    if task == "multiclass":
        return counted(len(examples.classes), "class")
    if task == "regression":
        gaps = sum(map(math.isnan, chain.from_iterable(rows)))
        return f"{counted(len(examples.columns), 'number')} a row, {gaps:,} missing"
    parts = [counted(len(examples.columns or examples.classes), "label")]
    if examples.columns:
        parts.append(f"{sum(len(row.unknown) for row in rows):,} cells unknown")
    elif examples.separator:
        parts.append(f"split at {examples.separator!r}")
    if without := sum(not row.present for row in rows):
        parts.append(f"{counted(without, 'row')} with none")
    return ", ".join(parts)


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


def _columns_within(sample: Sequence[Any], task: TaskName, examples: Examples) -> tuple[str, ...]:
    """Return the names of the values in each cell, if the cells are the rows of a matrix."""
    if keys := [str(key) for cell in sample if isinstance(cell, Mapping) for key in cell]:
        return tuple(dict.fromkeys(keys))
    rows = []
    for cell in sample:
        with suppress(CellError):  # it is refused with its line later
            rows += [] if (row := as_list(cell)) is None else [row]
    if rows and task == "multilabel":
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
    names, parsed = examples.column_names("multilabel"), _by_column(flag, examples.columns)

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
