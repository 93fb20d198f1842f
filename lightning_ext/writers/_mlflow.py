"""MLflow."""

import re
import uuid
from collections.abc import Mapping, Sequence

from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import LoggerAdapter
from lightning_ext.writers._pictures import open_png
from lightning_ext.writers._records import histogram_lines
from lightning_ext.writers._values import Cell, to_csv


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

    def _artifact(self, folder: str, step: int, extension: str, content: str) -> None:
        # Artifacts cannot be appended to, and a step can be written more than once.
        path = f"{folder}/step_{step:08d}_{uuid.uuid4().hex[:8]}.{extension}"
        self.logger.experiment.log_text(self.logger.run_id, content, path)


def _key(name: str) -> str:
    """Respell what MLflow refuses. Lightning would strip it, so that names collide or vanish."""
    name = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):04x}", name)
    parts = re.sub(r"[^\w/. -]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
