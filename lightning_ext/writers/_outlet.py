"""One logger as the writer sees it: a failure costs one warning, and an outage a pause."""

import warnings
from time import monotonic
from typing import Any

from lightning_ext.writers._adapter import Entries, LoggerAdapter, adapter_class

_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 600.0
_STALL = 10.0  # seconds. A failure that takes so long is an outage, whatever its error is.


class Outlet:
    """Sends entries to a logger through its adapter, and never raises."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._adapter: LoggerAdapter | None = None
        self._warned = False
        self._pause = self._resume_at = 0.0

    def send(self, entries: Entries, step: int) -> None:
        """Write one step, unless the backend is being left alone."""
        if (start := monotonic()) < self._resume_at:
            return
        if not (errors := self._write(entries, step)):
            self._pause = 0.0
            return
        is_down = self._adapter is not None and self._adapter._is_outage(errors[-1])
        if is_down or monotonic() - start > _STALL:
            self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            self._resume_at = monotonic() + self._pause
        if not self._warned:
            self._warned = True
            later = "left out until a try succeeds" if self._pause else "still tried"
            warnings.warn(
                f"{type(self._logger).__name__} failed to write step {step} "
                f"({type(errors[0]).__name__}: {errors[0]}). Training and the other loggers go on. "
                f"Later writes are {later}, with no further warning.",
                stacklevel=2,
            )

    def _write(self, entries: Entries, step: int) -> list[Exception]:
        errors = []
        try:
            self._adapter = self._adapter or adapter_class(self._logger)(self._logger)
            errors += self._adapter._write(entries, step)
            self._adapter._flush()
        except Exception as error:
            errors.append(error)
        return errors
