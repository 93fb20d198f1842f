"""Weights & Biases."""

import html
import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import Cell, Entries, LoggerAdapter
from lightning_ext.writers._pictures import open_png

_MAX_BINS = 512


class WandbAdapter(LoggerAdapter, logger="lightning.pytorch.loggers.wandb.WandbLogger"):
    """Gathers a step's entries into one row, because every call to W&B starts a new one."""

    _tables_are_costly = True  # each is a blocking call, and a version of an artifact

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._wandb = import_module("wandb")
        self._row: dict[str, Any] = {}
        self._texts: dict[str, list[str]] = {}

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._row.update(scalars)

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        for name, found in histograms.items():
            if found.count:
                bins = len(found.counts)
                starts = np.arange(0, bins, math.ceil(bins / _MAX_BINS))
                merged = np.add.reduceat(found.counts, starts), found.edges[np.append(starts, bins)]
                self._row[name] = self._wandb.Histogram(np_histogram=merged)

    def image(self, name: str, png: bytes, step: int) -> None:
        self._row[name] = self._wandb.Image(open_png(png))

    def text(self, name: str, text: str, step: int) -> None:
        self._texts.setdefault(name, []).append(text)

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        data = [list(row) for row in rows]
        self._row[name] = self._wandb.Table(list(columns), data, allow_mixed_types=True)

    def _write(self, entries: Entries, step: int) -> list[Exception]:
        errors = super()._write(entries, step)
        row, texts, self._row, self._texts = self._row, self._texts, {}, {}
        for name, parts in texts.items():
            escaped = html.escape("\n\n".join(parts))
            row[name] = self._wandb.Html(f'<pre style="white-space: pre-wrap">{escaped}</pre>')
        try:
            self._log(row, step)
        except Exception as error:  # W&B refuses a row as a whole, for any one file in it
            pieces = _apart(entries)
            if len(pieces) == 1 or self._is_outage(error):
                return [*errors, error]
            return [failure for piece in pieces for failure in self._write(piece, step)]
        return errors

    def _log(self, row: dict[str, Any], step: int) -> None:
        if not row:
            return
        run = self.logger.experiment
        if run.settings.sync_tensorboard:
            # Lightning then sends no step at all, and plots against TensorBoard's.
            row = {self._prefixed(name): value for name, value in row.items()}
            run.log(row | {"global_step": step, "trainer/global_step": step})
        else:
            # Never run.log(step=...), after which W&B drops rows of earlier steps.
            self.logger.log_metrics(row, step)


def _apart(entries: Entries) -> list[Entries]:
    """Return the numbers, if there are any, and each entry that W&B keeps as a file."""
    numbers = Entries(entries.scalars, entries.histograms)
    return [
        *([numbers] if entries.scalars or entries.histograms else []),
        *(Entries(images={name: png}) for name, png in entries.images.items()),
        *(Entries(texts=[text]) for text in entries.texts),
        *(Entries(tables={name: table}) for name, table in entries.tables.items()),
    ]
