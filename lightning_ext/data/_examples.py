"""Examples as they were read, before a model's tokenizer and labels turn them into numbers."""

import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import (
    MULTILABEL,
    REGRESSOR,
    CellError,
    label_name,
)
from lightning_ext.data._messages import (
    MAX_CLASSES,
    Position,
    Tally,
    at,
    listed,
    shown,
    warn,
)
from lightning_ext.text import Piece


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
