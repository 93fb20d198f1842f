"""The interface that a backend implements, and the plain host values that it gets."""

import csv
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ext._compat.lightning import logger_prefix
from lightning_ext._utils.devices import read_numbers
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.redaction import inert_cell
from lightning_ext.stats import Histogram

_ADAPTERS: dict[str, type["LoggerAdapter"]] = {}

Cell = str | int | float | bool | None


class FindingText(str):
    """A check's message, with the fields that a run's files keep beside it for the report."""

    fields: dict[str, Any]


@dataclass
class Entries:
    """What was written for one step, as host values."""

    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    images: dict[str, bytes] = field(default_factory=dict)
    texts: list[tuple[str, str]] = field(default_factory=list)
    tables: dict[str, tuple[list[str], list[list[Cell]]]] = field(default_factory=dict)


class LoggerAdapter:
    """Connects one kind of logger to the `Writer`.

    Name the logger's class in the class statement, and override what its backend can show. The
    adapter also serves that logger's subclasses, and the latest one defined for a class wins.
    Methods run on rank 0 only, and get values on the CPU. Scalars go to ``log_metrics`` unless
    `scalars` is overridden. Any other kind without a method is dropped, with one warning.
    A method that raises ``ConnectionError`` or ``TimeoutError`` pauses the writes to its logger.

    Args:
        logger: The logger to write to, kept as ``self.logger``. The writer passes it.

    Example:
        >>> from lightning.pytorch.loggers import CSVLogger
        >>> class ChatLogger(CSVLogger): ...
        >>> class ChatAdapter(LoggerAdapter, logger=ChatLogger):
        ...     def text(self, name, text, step):
        ...         print(f"[{step}] {name}: {text}")
    """

    _tables_are_costly = False
    _is_local = False  # whether what it writes stays in the run's folder

    def __init_subclass__(cls, logger: type | str | None = None) -> None:
        """Serve ``logger``: a class, or its module and name where importing it is not wanted."""
        if logger is not None:
            _ADAPTERS[_key(logger)] = cls

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._warned = False

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Write numbers."""
        self.logger.log_metrics(dict(scalars), step)

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        """Write histograms. One with no finite value has a ``count`` of 0."""
        self._leave_out("histograms")

    def image(self, name: str, png: bytes, step: int) -> None:
        """Write a picture, given as the content of a PNG file."""
        self._leave_out("images")

    def text(self, name: str, text: str, step: int) -> None:
        """Write plain text. A step can have several texts of one name."""
        self._leave_out("text")

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        """Write a table whose cells are strings, numbers, booleans or ``None``."""
        self._leave_out("tables")

    def _write(self, entries: Entries, step: int) -> list[Exception]:
        """Write one step and return what went wrong. One refused entry does not cost the rest."""
        calls: list[tuple[Any, ...]] = [
            *([(self.scalars, entries.scalars)] if entries.scalars else []),
            *([(self.histograms, entries.histograms)] if entries.histograms else []),
            *((self.image, *image) for image in entries.images.items()),
            *((self.text, *text) for text in entries.texts),
            *((self.table, name, *table) for name, table in entries.tables.items()),
        ]
        errors = []
        for method, *arguments in calls:
            try:
                method(*arguments, step)
            except Exception as error:
                errors.append(error)
                if self._is_outage(error):
                    break
        return errors

    def _is_outage(self, error: Exception) -> bool:
        """Say whether an error means that the server is down, and not that it refused an entry."""
        return isinstance(error, ConnectionError | TimeoutError)

    def _flush(self) -> None:
        """End a step's writes as the Trainer ends its own."""
        self.logger.save()

    def _prefixed(self, name: str, separator: str = "-") -> str:
        """Apply the logger's ``prefix``, which calls on its ``experiment`` go round."""
        prefix = logger_prefix(self.logger)
        return f"{prefix}{separator}{name}" if prefix else name

    def _leave_out(self, kind: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self.logger).__name__} gets scalars, but has no adapter for {kind}, so "
                "they are left out. Subclass lightning_ext.writers.LoggerAdapter to add one, or "
                "add a JSONLogger to keep them in files.",
                stacklevel=2,
            )


def _key(logger: type | str) -> str:
    """Name a class alike in Lightning's two namespaces."""
    path = logger if isinstance(logger, str) else f"{logger.__module__}.{logger.__qualname__}"
    return path.replace("pytorch_lightning.", "lightning.pytorch.", 1)


def is_placeholder(logger: object) -> bool:
    """Say whether this is the logger that stands in during ``fast_dev_run`` and tuning."""
    return _key(type(logger)) == "lightning.pytorch.loggers.logger.DummyLogger"


def adapter_class(logger: object) -> type[LoggerAdapter]:
    """Return the adapter of the logger's nearest class that has one."""
    keys = map(_key, type(logger).__mro__)
    return next((_ADAPTERS[key] for key in keys if key in _ADAPTERS), LoggerAdapter)


def check_name(name: object) -> None:
    """Refuse a name that no backend could show."""
    if not isinstance(name, str) or not name:
        raise InputError(f"The name is {name!r}, but must be a string such as 'train/loss'.")


def check_not_sharded(name: str, value: object) -> None:
    """Refuse a DTensor: the writer runs on rank 0 alone, where gathering one would hang."""
    if isinstance(value, Tensor) and hasattr(value, "full_tensor"):
        raise InputError(
            f"{name!r} is a DTensor, of which this rank holds only a part. "
            "Call .full_tensor() on every rank, and write the result."
        )


def to_floats(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the values as floats, with one host read for each device and dtype."""
    numbers: list[Tensor | float] = []
    for name, value in values.items():
        check_name(name)
        check_not_sharded(name, value)
        is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        numbers.append(value.detach().reshape(()) if is_number else _to_float(name, value))
    return dict(zip(values, read_numbers(numbers), strict=True))


def _to_float(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float):
        return float(value)
    found = type(value).__name__
    if isinstance(value, Tensor | np.ndarray):
        found += f" of shape {tuple(value.shape)}"
    raise InputError(
        f"The scalar {name!r} is a {found}, but must be one real number. "
        "Reduce it first, or write it as a histogram or as text."
    )


def to_tensor(name: str, values: Any) -> Tensor:
    """Return the values of a histogram as a tensor."""
    check_not_sharded(name, values)
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The histogram {name!r} was given a {type(values).__name__}, but needs a Histogram, "
            "a tensor or an array of numbers."
        ) from error


def to_table(
    name: str, columns: Iterable[object], rows: Iterable[Iterable[object]]
) -> tuple[list[str], list[list[Cell]]]:
    """Return a copy of the table that holds only strings, numbers, booleans and ``None``."""
    header = [str(column) for column in columns]
    if isinstance(columns, str) or not header or len(set(header)) < len(header):
        raise InputError(
            f"The table {name!r} has the columns {columns!r}, but needs a list of distinct names."
        )
    cells = []
    for index, row in enumerate(_on_host(rows)):
        row = _on_host(row)
        values = None if isinstance(row, str | Mapping) or not np.iterable(row) else list(row)
        if values is None or len(values) != len(header):
            raise InputError(
                f"Row {index} of the table {name!r} is {row!r}, but must be a list with one value "
                f"for each of {header}."
            )
        cells.append([_to_cell(value) for value in values])
    return header, cells


def _on_host(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _to_cell(value: object) -> Cell:
    value = _on_host(value)
    if value is None or isinstance(value, int | float):
        return value
    return encodable(str(value))


def encodable(text: str) -> str:
    """Spell out lone surrogates, as in an undecodable file name: no backend can store them."""
    return text.encode(errors="backslashreplace").decode()


def to_csv(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Return a table as the content of a CSV file, in which no text is a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(inert_cell, row) for row in [columns, *rows])
    return buffer.getvalue()
