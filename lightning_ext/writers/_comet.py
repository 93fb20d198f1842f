"""Comet."""

import hashlib
import io
import warnings
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from importlib import import_module
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext._utils import keys
from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import Cell, LoggerAdapter, to_csv

_LONGEST_NAME = 99  # Comet cuts one of 100
_MOST = {"texts": 500, "images": 100_000}  # in an experiment
_UPLOADS_A_MINUTE = 8_000
_KEPT_FOR_FINDINGS = 100  # of each of those


class CometAdapter(LoggerAdapter, logger="lightning.pytorch.loggers.comet.CometLogger"):
    """Writes Comet's own kinds of assets, within its limits."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        # Slow to make, and serialised by each call that takes it, so one serves for all.
        self._histogram = import_module("comet_ml.data_structure").Histogram()
        self._buckets = np.array(self._histogram.values)
        self._is_online = _is_online(logger.experiment)
        self._sent: Counter[str] = Counter()
        self._last_minute: deque[float] = deque()

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        room = _LONGEST_NAME - len(self._prefixed(""))
        super().scalars({_shortened(name, room): value for name, value in scalars.items()}, step)

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        for name, found in histograms.items():
            if found.count and self._admits("histograms", name):
                self._histogram.counts = np.append(spread(found, self._buckets), 0).tolist()
                self.logger.experiment.log_histogram_3d(
                    self._histogram, name=self._prefixed(name), step=step
                )

    def image(self, name: str, png: bytes, step: int) -> None:
        if self._admits("images", name):  # as a file: Comet stretches the contrast of arrays
            self.logger.experiment.log_image(io.BytesIO(png), name=self._prefixed(name), step=step)

    def text(self, name: str, text: str, step: int) -> None:
        if self._admits("texts", name):
            about = {"name": self._prefixed(name)}
            self.logger.experiment.log_text(text, step=step, metadata=about)

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        # log_table takes no step, and uploads a local file instead if one has the table's name.
        if self._admits("tables", name):
            file_name = f"{self._prefixed(name)}.csv"
            self.logger.experiment.log_asset_data(to_csv(columns, rows), name=file_name, step=step)

    def _admits(self, kind: str, name: str) -> bool:
        """Count an upload, unless it would pass a limit, past which Comet drops findings too."""
        now, recent = monotonic(), self._last_minute
        while recent and recent[0] < now - 60:
            recent.popleft()
        kept = 0 if name in keys.FINDINGS else _KEPT_FOR_FINDINGS
        if kind in _MOST and self._sent[kind] >= _MOST[kind] - kept:
            limit = f"{_MOST[kind]:,} {kind} in an experiment"
        elif self._is_online and len(recent) >= _UPLOADS_A_MINUTE - kept:
            limit = f"{_UPLOADS_A_MINUTE:,} uploads a minute"
        else:
            self._sent[kind] += 1
            recent.append(now)
            return True
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Comet takes {limit}, so {name} and whatever else would pass a limit is left out, "
                "with room kept for findings. Log less often, or choose with include.",
                stacklevel=2,
            )
        return False

    def _prefixed(self, name: str, separator: str = "_") -> str:
        return super()._prefixed(name, separator)


def _is_online(experiment: object) -> bool:
    return not isinstance(experiment, import_module("comet_ml").OfflineExperiment)


def _shortened(name: str, room: int) -> str:
    """Put a hash in place of a long name's middle. Comet would cut its end, and merge series."""
    if len(name) <= room:
        return name
    middle = f"~{hashlib.sha256(name.encode()).hexdigest()[:8]}~"
    start, end = (max(room - len(middle), 0) * share // 3 for share in (1, 2))
    return name[:start] + middle + name[len(name) - end :]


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
