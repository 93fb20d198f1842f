"""Examples as they were read, before a model's tokenizer and labels turn them into numbers."""

import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._cells import CellError, label_name
from lightning_ext.data._limits import MAX_CLASSES
from lightning_ext.data._notices import listed, shown, warn


@dataclass
class Examples:
    """One source's examples.

    Attributes:
        source: What messages call it.
        unit: What positions in it are called: a line, a row.
        inputs: Texts, lists of words, or arrays.
        labels: Beside each input its label, or a list with one for each word. Empty if unlabelled.
        classes: Each label in the source, with the position at which it first appears.
    """

    source: str
    unit: str = "line"
    inputs: list[Any] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict, repr=False)

    def label(self, cell: Any, position: int) -> str:
        """Return a cell's label, empty if it has none, and note its class."""
        if type(cell) is str and cell in self._names:
            return self._names[cell]
        try:
            name = label_name(cell)
        except CellError as error:
            raise error.at(self.source, self.unit, position) from None
        name = self._names.setdefault(name, name)  # all rows of a class share one string
        if type(cell) is str:
            self._names[cell] = name
        if name:
            self.classes.setdefault(name, position)
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{self.source} has more classes than the limit of {MAX_CLASSES:,}. If its labels "
                f"are ids or texts (one is {shown(name)}), set label_column to another column."
            )
        return name

    def select(self, indices: Sequence[int]) -> "Examples":
        """Return some of the examples. ``classes`` still describes the whole source."""
        return replace(
            self,
            inputs=[self.inputs[index] for index in indices],
            labels=[self.labels[index] for index in indices],
        )

    def fingerprint(self) -> int:
        """Return a checksum of the labels in their order, which is all that a split depends on."""
        return zlib.crc32(repr(self.labels).encode("utf-8", "replace"))

    def at(self, positions: Sequence[int]) -> str:
        """Name the first few of some positions: ``lines 4, 9``."""
        return f"{self.unit}{'s' * (len(positions) > 1)} {listed(positions)}"

    def report_case_twins(self) -> None:
        """Warn of labels that differ only by case. They stay apart, as they may be meant to."""
        groups = defaultdict(list)
        for name in self.classes:
            groups[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
        twins = [name for group in groups.values() if len(group) > 1 for name in group]
        if twins:
            warn(
                f"{self.source} has labels that differ only by case, width or a full stop, and "
                f"each is a class of its own: {self.located(twins)}. If they mean the same, spell "
                "them alike."
            )

    def located(self, names: Iterable[str]) -> str:
        """Name the first few of some classes, each with where it first appears."""
        return listed([f"{shown(n)} ({self.unit} {self.classes[n]})" for n in names], most=6)
