"""MLflow."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module

from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import Cell, Entries, LoggerAdapter, to_csv
from lightning_ext.writers._files import histogram_lines
from lightning_ext.writers._pictures import open_png

_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the first retry does not sleep
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
}


class MLflowAdapter(LoggerAdapter, logger="lightning.pytorch.loggers.mlflow.MLFlowLogger"):
    """Writes artifacts for histograms, text and tables, which MLflow has no series of."""

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        super().scalars({_key(name): value for name, value in scalars.items()}, step)

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        named = {self._prefixed(name): found for name, found in histograms.items()}
        self._artifact("histograms", step, "jsonl", histogram_lines(named, step))

    def image(self, name: str, png: bytes, step: int) -> None:
        key = _key(self._prefixed(name))
        self.logger.experiment.log_image(
            self.logger.run_id, open_png(png), key=key, step=step, synchronous=True
        )

    def text(self, name: str, text: str, step: int) -> None:
        self._artifact(f"text/{_key(self._prefixed(name))}", step, "txt", text)

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        self._artifact(f"tables/{_key(self._prefixed(name))}", step, "csv", to_csv(columns, rows))

    def _write(self, entries: Entries, step: int) -> list[Exception]:
        with _impatient():
            return super()._write(entries, step)

    def _is_outage(self, error: Exception) -> bool:
        if hasattr(error, "get_http_status_code"):  # 500 also if the server gave no answer
            return bool((status := error.get_http_status_code()) >= 500 or status == 429)
        return isinstance(error, import_module("requests").RequestException)

    def _artifact(self, folder: str, step: int, extension: str, content: str) -> None:
        # Artifacts cannot be appended to, and a step can be written more than once.
        path = f"{folder}/step_{step:08d}_{uuid.uuid4().hex[:8]}.{extension}"
        self.logger.experiment.log_text(self.logger.run_id, content, path)


@contextlib.contextmanager
def _impatient() -> Iterator[None]:
    """Keep MLflow from sleeping between retries. It reads these at each request."""
    unset = _IMPATIENT.keys() - os.environ.keys()
    os.environ.update({name: _IMPATIENT[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _key(name: str) -> str:
    """Respell what MLflow refuses. Lightning would strip it, so that names collide or vanish."""
    name = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):04x}", name)
    parts = re.sub(r"[^\w/. -]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
