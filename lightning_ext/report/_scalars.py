"""Read the scalars of ``metrics.csv`` and ``metrics.jsonl``, whole or cut short."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import InputError
from lightning_ext.report._restarts import Restarts
from lightning_ext.report._series import Series
from lightning_ext.writers import FORMAT_VERSION, METRICS_FILE, parse

CSV_FILE = "metrics.csv"

_JSON_BYTES = 2**16  # few enough records at once that the garbage collector seldom walks over them
_CSV_BYTES = 2**21
_RECORD_START = b'{"format_version":%d,"step":' % FORMAT_VERSION

_Block = tuple[tuple[str, ...], NDArray[np.float64]]
"""Names, and rows of a line's number, its step and a value for each name."""
_Rows = dict[tuple[str, ...], list[tuple[Any, ...]]]
"""The same before the cells are numbers."""


def read_scalars(folder: Path, restarts: Restarts) -> dict[str, Series]:
    """Return each scalar's series. Where a resumed run logged a step again, the later one wins."""
    blocks: dict[tuple[str, ...], list[NDArray[np.float64]]] = defaultdict(list)
    readers: dict[str, Callable[[Path], Iterable[_Block]]] = {
        CSV_FILE: _csv_blocks,
        METRICS_FILE: partial(_json_blocks, restarts=restarts),
    }
    for file, read in readers.items():
        for names, block in read(folder / file) if (folder / file).is_file() else ():
            blocks[names].append(block)
    pieces = defaultdict(list)
    for names, alike in blocks.items():
        block = np.concatenate(alike)
        block = block[np.isfinite(block[:, 1])]
        for column, name in enumerate(names if len(block) else (), 2):
            pieces[name].append(block[:, [0, 1, column]])
    series = {}
    for name, parts in pieces.items():
        points = np.concatenate(parts)
        _, steps, values = points[np.argsort(-points[:, 0], kind="stable")].T
        steps, latest = np.unique(steps.astype(np.int64), return_index=True)
        series[name] = Series(steps, values[latest])
    return series


def first_time(folder: Path) -> float | None:
    """Return when the first line was logged, in Unix seconds. ``CSVLogger`` does not say."""
    if not (path := folder / METRICS_FILE).is_file():
        return None
    with path.open("rb") as file:
        time = next(iter(parse(file, path)), {}).get("time")
    return time if isinstance(time, int | float) and 0 < time < 1e10 else None


def _blocks(rows: _Rows) -> Iterator[_Block]:
    for names, table in rows.items():
        try:
            block = np.array(table, dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            block = None
        if block is not None and not np.isnan(block).any():  # NumPy would take None for a NaN
            yield names, block
            continue
        for column, name in enumerate(names, 2):
            points = []
            for row in table:
                try:
                    points.append((row[0], float(row[1]), float(row[column])))
                except (TypeError, ValueError, OverflowError):
                    continue  # loggers take strings and dictionaries too
            yield (name,), np.array(points).reshape(-1, 3)


def _json_blocks(path: Path, restarts: Restarts) -> Iterator[_Block]:
    done = 0
    with path.open("rb") as file:
        for lines, limit in _chunks(file, restarts):
            rows: _Rows = defaultdict(list)
            try:
                for number, record in enumerate(_records(lines, path), done):
                    scalars = record["scalars"]
                    rows[tuple(scalars)].append((number, record["step"], *scalars.values()))
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{path} holds a line without a step and its scalars, so it is not as "
                    "JSONLogger writes it. Use the file as the logger left it."
                ) from error
            done += len(lines)
            for names, block in _blocks(rows):
                yield names, block[block[:, 1] < limit]


def _chunks(file: BinaryIO, restarts: Restarts) -> Iterator[tuple[list[bytes], float]]:
    """Yield lines of one fit at a time, with the step from which on they are outdated."""
    while True:
        start = file.tell()
        left = restarts.next_offset(METRICS_FILE, start) - start
        if not (text := file.read(int(min(left, _JSON_BYTES)))):
            return
        text += file.readline() if len(text) < left else b""
        yield io.BytesIO(text).readlines(), restarts.step_limit(METRICS_FILE, start)


def _records(lines: list[bytes], path: Path) -> Iterable[dict[str, Any]]:
    """Parse whole lines of this format in one call, which takes a third of the time."""
    joined = b",".join(lines)
    if joined.count(_RECORD_START) == len(lines):
        try:
            return list(json.loads(b"[%s]" % joined))
        except ValueError:
            pass
    return parse(lines, path)


def _csv_blocks(path: Path) -> Iterable[_Block]:
    try:
        return list(_plain_csv_blocks(path))
    except ValueError:
        return _any_csv_blocks(path)


def _plain_csv_blocks(path: Path) -> Iterator[_Block]:
    """Read a file of bare numbers without a Python object for each empty cell, which most are.

    Raises:
        ValueError: It holds anything else.
    """
    with path.open("rb") as file:
        if b'"' in (first := file.readline()) or b"\r" in first.rstrip():
            raise ValueError
        header = first.decode("utf-8-sig").rstrip("\r\n").split(",")
        step_column, done = header.index("step"), 0
        while lines := [line for line in file.readlines(_CSV_BYTES) if line.endswith(b"\n")]:
            text = b"".join(lines).replace(b"\r", b"")
            codes = np.frombuffer(text, np.uint8)
            is_end = (codes == ord(",")) | (codes == ord("\n"))
            ends = np.flatnonzero(is_end).reshape(len(lines), len(header))
            rows, columns = np.nonzero(np.diff(ends.ravel(), prepend=-1).reshape(ends.shape) > 1)
            values = np.array(list(map(float, text.replace(b",", b" ").split())))
            is_regular = len(values) == len(rows) and (codes[ends[:, -1]] == ord("\n")).all()
            if not is_regular or len(steps := values[columns == step_column]) != len(lines):
                raise ValueError
            points = np.stack([rows + done, steps[rows], values], 1)
            done += len(lines)
            for column in np.unique(columns[columns != step_column]).tolist():
                yield (header[column],), points[columns == column]


def _any_csv_blocks(path: Path) -> Iterator[_Block]:
    found: _Rows = defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        # CSVLogger ends every line, so one with no end may stop in the middle of a number.
        rows = csv.reader(line.replace("\0", "") for line in file if line[-1] in "\r\n")
        try:
            header = next(rows, ["step"])
            if "step" not in header:
                raise csv.Error("there is no 'step' among its comma-separated columns")
            column = header.index("step")
            for row in filter(any, rows):
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                step, row[column] = float(row[column]), ""
                found[tuple(compress(header, row))].append(
                    (rows.line_num, step, *filter(None, row))
                )
        except (csv.Error, ValueError) as error:
            raise InputError(
                f"Line {rows.line_num} of {path} is not as CSVLogger writes it: {error}. "
                "Use the file as the logger left it."
            ) from error
    return _blocks(found)
