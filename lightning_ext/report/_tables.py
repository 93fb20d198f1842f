"""Tables as the pages show them: sortable, and open about what they leave out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ext.report._text import figure, shortened

MOST_ROWS = 500
_LONGEST_CELL = 600
_PROSE = 45  # characters in a cell, from which on a phone gives it a line of its own
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # as the files spell them


@dataclass(frozen=True)
class Cell:
    """``value`` is what a number is sorted by, ``style`` a CSS class, and ``link`` a URL."""

    text: str
    value: float | None = None
    style: str = ""
    link: str = ""


@dataclass(frozen=True)
class Table:
    """A table for the ``table`` macro.

    Attributes:
        total: How many rows there were before any were left out.
        order: The column by which the rows are sorted, and whether the largest is first.
    """

    columns: Sequence[str]
    rows: list[list[Cell]]
    total: int
    order: tuple[int, bool] | None = None

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        columns = range(len(self.columns))
        return [any(row[index].value is not None for row in self.rows) for index in columns]

    @property
    def is_wordy(self) -> bool:
        """Whether a row is too long for a line of a phone."""
        longest = max((len(cell.text) for row in self.rows for cell in row[:1]), default=0)
        return longest > _PROSE or len(self.columns) > 5 or self.numeric.count(False) > 2


def cell_of(content: Any, *, share: bool = False) -> Cell:
    """Return a logged cell. A ``share`` from 0 to 1 gets a bar."""
    if isinstance(content, bool) or not isinstance(content, int | float):
        style = "number" if content in _NOT_FINITE else ""
        return Cell(shortened(figure(content), _LONGEST_CELL), style=style)
    if share and 0 <= content <= 1:
        return Cell(f"{content:.3f}", content, "number meter")
    return Cell(figure(content), content if math.isfinite(content) else None, "number")


def table_of(
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    order: tuple[int, bool] | None = None,
    shares: Sequence[str] = (),
) -> Table:
    """Return the first rows of a logged table, with bars in the columns named in ``shares``."""
    blank = [None] * len(columns)
    cells = [
        [cell_of(c, share=name in shares) for name, c in zip(columns, [*row, *blank], strict=False)]
        for row in rows[:MOST_ROWS]
    ]
    return Table(columns, cells, len(rows), order)
