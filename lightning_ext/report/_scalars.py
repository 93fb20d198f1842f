"""Read the scalars of ``metrics.csv`` and ``metrics.jsonl``, whole or cut short."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import InputError
from lightning_ext.writers import FORMAT_VERSION, METRICS_FILE, parse

CSV_FILE = "metrics.csv"

_ROWS_AT_ONCE = 500  # few enough that the garbage collector seldom walks over them

_Row = tuple[tuple[str, ...], tuple[Any, ...]]
"""The names, and the step followed by their values."""


@dataclass(frozen=True)
class Series:
    """A scalar's values at increasing steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def finite(self) -> "Series":
        """Return the points that are neither NaN nor infinite."""
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])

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
        """Return the mean of the finite values among each finite point's last ``window``."""
        finite = np.isfinite(self.values)
        # Not differences of a running sum, in which one huge loss would swamp all later ones.
        total, count = (
            np.convolve(part, np.ones(window))[: len(finite)]
            for part in (np.where(finite, self.values, 0), finite)
        )
        return Series(self.steps, total / np.where(finite, count, np.nan))


def read_scalars(folder: Path) -> dict[str, Series]:
    """Return each scalar's series. Where a resumed run logged a step again, the later one wins."""
    pieces: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    rows_read = 0
    for file, read in ((CSV_FILE, _csv_rows), (METRICS_FILE, _json_rows)):
        rows = read(folder / file) if (folder / file).is_file() else iter(())
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            alike: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
            for position, (names, values) in enumerate(chunk, rows_read):
                alike[names].append((position, *values))
            rows_read += len(chunk)
            for names, table in alike.items():
                for name, points in zip(names, _columns(table), strict=True):
                    pieces[name].append(points)
    series = {}
    for name, parts in pieces.items():
        points = np.concatenate(parts)
        points = points[np.isfinite(points[:, 1])]
        _, steps, values = points[np.argsort(-points[:, 0])].T
        steps, latest = np.unique(steps.astype(np.int64), return_index=True)
        if len(steps):
            series[name] = Series(steps, values[latest])
    return series


def _columns(table: list[tuple[Any, ...]]) -> Iterator[NDArray[np.float64]]:
    """Yield ``[rows, (position, step, value)]`` for each column after the position and the step."""
    try:
        block = np.array(table, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        block = None
    if block is not None and not np.isnan(block).any():  # NumPy would take None for a NaN
        yield from (block[:, [0, 1, column]] for column in range(2, block.shape[1]))
        return
    for column in range(2, len(table[0])):
        points = []
        for row in table:
            try:
                points.append((row[0], float(row[1]), float(row[column])))
            except (TypeError, ValueError, OverflowError):
                continue  # loggers take strings and dictionaries too
        yield np.array(points).reshape(-1, 3)


def first_time(folder: Path) -> float | None:
    """Return when the first line was logged, in Unix seconds. ``CSVLogger`` does not say."""
    if not (path := folder / METRICS_FILE).is_file():
        return None
    with path.open("rb") as file:
        time = next(iter(parse(file, path)), {}).get("time")
    return time if isinstance(time, int | float) and 0 < time < 1e10 else None


def _json_rows(path: Path) -> Iterator[_Row]:
    with path.open("rb") as file:
        while lines := list(islice(file, _ROWS_AT_ONCE)):
            try:  # in one call, which takes a third of the time
                records = json.loads(b"[" + b",".join(lines) + b"]")
                is_plain = all(record["format_version"] == FORMAT_VERSION for record in records)
            except (ValueError, TypeError, KeyError):
                is_plain = False
            for record in records if is_plain else parse(lines, path):
                scalars = record["scalars"]
                yield tuple(scalars), (record["step"], *scalars.values())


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
                yield tuple(compress(header, row)), (step, *filter(None, row))
        except (csv.Error, ValueError) as error:
            raise InputError(
                f"Line {rows.line_num} of {path} is not as CSVLogger writes it: {error}. "
                "Use the file as the logger left it."
            ) from error
