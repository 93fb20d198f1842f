"""Comet."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import LoggerAdapter
from lightning_ext.writers._values import Cell, to_csv


class CometAdapter(LoggerAdapter, logger="lightning.pytorch.loggers.comet.CometLogger"):
    """Writes Comet's own kinds of assets."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        # Slow to make, and serialised by each call that takes it, so one serves for all.
        self._histogram = import_module("comet_ml.data_structure").Histogram()
        self._buckets = np.array(self._histogram.values)

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        for name, found in histograms.items():
            if found.count:
                self._histogram.counts = np.append(spread(found, self._buckets), 0).tolist()
                self.logger.experiment.log_histogram_3d(
                    self._histogram, name=self._prefixed(name), step=step
                )

    def image(self, name: str, png: bytes, step: int) -> None:
        # As a file, because Comet stretches the contrast of arrays.
        self.logger.experiment.log_image(io.BytesIO(png), name=self._prefixed(name), step=step)

    def text(self, name: str, text: str, step: int) -> None:
        self.logger.experiment.log_text(text, step=step, metadata={"name": self._prefixed(name)})

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        # log_table takes no step, and uploads a local file instead if one has the table's name.
        file_name = f"{self._prefixed(name)}.csv"
        self.logger.experiment.log_asset_data(to_csv(columns, rows), name=file_name, step=step)

    def _prefixed(self, name: str, separator: str = "_") -> str:
        return super()._prefixed(name, separator)


def spread(found: Histogram, buckets: NDArray[np.float64]) -> NDArray[np.int64]:
    """Share each bin's count among the buckets that it overlaps, keeping the total exact.

    Comet's buckets are fixed. Adding the bins' centres to them would draw a comb, and its ``add``
    puts magnitudes below 1e-12 in buckets of the wrong sign.

    Args:
        found: A histogram with at least one finite value.
        buckets: Edges from -inf to inf. A bucket holds its left edge.
    """
    edges = found.edges.clip(found.min, found.max)
    below = np.interp(buckets, edges, np.append(0, found.counts.cumsum()))
    below[buckets <= found.min] = 0
    below[buckets > found.max] = found.count
    counts: NDArray[np.int64] = np.diff(np.rint(below).astype(np.int64))
    return counts
