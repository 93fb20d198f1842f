"""Read the scalars of ``metrics.csv`` and ``metrics.jsonl``, whole or cut short."""

import csv
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import InputError
from lightning_ext.writers import METRICS_FILE, parse

CSV_FILE = "metrics.csv"

_Row = tuple[float, Iterable[tuple[str, Any]]]


@dataclass(frozen=True)
class Series:
    """A scalar's values at increasing steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def thinned(self, points: int) -> "Series":
        """Keep about ``points``: the ends, and each stretch's extremes, so that spikes stay."""
        if len(self.steps) <= points:
            return self
        size = -(-len(self.steps) // (points // 2))
        # argmin and argmax both pick a NaN if there is one, so those stay too.
        blocks = np.pad(self.values, (0, -len(self.steps) % size), "edge").reshape(-1, size)
        starts = np.arange(len(blocks)) * size
        kept = [starts + blocks.argmin(1), starts + blocks.argmax(1), [0, len(self.steps) - 1]]
        index = np.unique(np.concatenate(kept))
        return Series(self.steps[index], self.values[index])

    def smoothed(self, window: int) -> "Series":
        """Return the mean of the finite values among each point's last ``window``."""
        finite = np.isfinite(self.values)
        # Not differences of a running sum, in which one huge loss would swamp all later ones.
        total, count = (
            np.convolve(part, np.ones(window))[: len(finite)]
            for part in (np.where(finite, self.values, 0), finite)
        )
        return Series(self.steps, total / np.where(count, count, np.nan))


def read_scalars(folder: Path) -> dict[str, Series]:
    """Return each scalar's series. Where a resumed run logged a step again, the later one wins."""
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for file, read in ((CSV_FILE, _csv_rows), (METRICS_FILE, _json_rows)):
        for step, row in read(folder / file) if (folder / file).is_file() else ():
            for name, value in row:
                try:
                    pair = step, float(value)
                except (TypeError, ValueError):
                    continue  # loggers take strings and dictionaries too
                points[name].extend(pair)
    series = {}
    for name, pairs in points.items():
        steps, values = np.array(pairs).reshape(-1, 2)[::-1].T
        steps, latest = np.unique(steps.astype(np.int64), return_index=True)
        series[name] = Series(steps, values[latest])
    return series


def _json_rows(path: Path) -> Iterator[_Row]:
    with path.open("rb") as file:
        for record in parse(file, path):
            yield record["step"], record["scalars"].items()


def _csv_rows(path: Path) -> Iterator[_Row]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        # CSVLogger ends every line, so one with no end may stop in the middle of a number.
        rows = csv.reader(line.replace("\0", "") for line in file if line[-1] in "\r\n")
        try:
            header = next(rows, None)
            if header is None:
                return
            if "step" not in header:
                raise csv.Error("there is no 'step' among its comma-separated columns")
            column = header.index("step")
            for row in filter(any, rows):
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                step, row[column] = float(row[column]), ""
                yield step, zip(compress(header, row), filter(None, row), strict=True)
        except (csv.Error, ValueError) as error:
            raise InputError(
                f"Line {rows.line_num} of {path} is not as CSVLogger writes it: {error}. "
                "Use the file as the logger left it."
            ) from error
