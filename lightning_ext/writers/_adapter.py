"""The interface that a backend implements, and how a logger finds its adapter."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_ext._lightning import logger_prefix
from lightning_ext.stats import Histogram
from lightning_ext.writers._values import Cell

_ADAPTERS: dict[str, type["LoggerAdapter"]] = {}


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
    """Name a class so that its twins in Lightning's two namespaces are one."""
    path = logger if isinstance(logger, str) else f"{logger.__module__}.{logger.__qualname__}"
    return path.replace("pytorch_lightning.", "lightning.pytorch.", 1)


def is_placeholder(logger: object) -> bool:
    """Say whether this is the logger that stands in during ``fast_dev_run`` and tuning."""
    return _key(type(logger)) == "lightning.pytorch.loggers.logger.DummyLogger"


def adapter_class(logger: object) -> type[LoggerAdapter]:
    """Return the adapter of the logger's nearest class that has one."""
    keys = map(_key, type(logger).__mro__)
    return next((_ADAPTERS[key] for key in keys if key in _ADAPTERS), LoggerAdapter)
