"""The one shape that every format is read into."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._notices import Position

Row = tuple[Position, Sequence[Any]]

SAMPLE_ROWS = 1000  # how many rows the layout of a table is judged by


@dataclass(frozen=True)
class Table:
    """Rows of cells, to be read once.

    Attributes:
        name: What messages call it.
        rows: Each row's number and cells.
        unit: What those numbers count.
        columns: Their names, if the format holds them apart from the rows.
        delimiter: What separates the cells, if the rows were split from lines of text.
        form: How it was read, for the user.
        plain: Whether nothing says that these lines are a table, so that each may be a text.
        spanning: The rows so far that span lines, and may be several joined by stray quotes.
        bare: Whether the rows are Python's own, with no names but those made up in ``columns``.
    """

    name: str
    rows: Iterator[Row]
    unit: str = "line"
    columns: list[str] | None = None
    delimiter: str | None = None
    form: str = ""
    plain: bool = False
    spanning: list[Row] = field(default_factory=list)
    bare: bool = False


@contextmanager
def parsing(name: str, what: str) -> Iterator[None]:
    """Turn a parser's failure into a message. On damaged files they raise errors of any type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise InputError(f"{name} is not a readable {what} ({reason}). Save it again.") from error
