"""The files of a run's folder: their names, their JSON Lines records, and safe appending."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from lightning.fabric.utilities.cloud_io import get_filesystem
from numpy.typing import NDArray

from lightning_ext._core import can_append, check_format_version
from lightning_ext.stats import Histogram

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
SUMMARIES_FILE = "summaries.jsonl"
RESTARTS_FILE = "restarts.jsonl"
SETUP_FILE = "setup.yaml"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


def strict(value: Any) -> Any:
    """Spell NaN and the infinities, which JSON lacks, as strings that ``float`` reads back."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def line(step: int, **fields: Any) -> str:
    """Return one record. Each has its own version, so no line depends on another surviving."""
    return _encode({"format_version": FORMAT_VERSION, "step": step, **fields}) + "\n"


def histogram_lines(histograms: Mapping[str, Histogram], step: int) -> str:
    """Return a record for each histogram."""
    return "".join(
        line(
            step,
            kind="histogram",
            name=name,
            nan_count=int(found.nan_count),
            inf_count=int(found.inf_count),
            zero_count=int(found.zero_count),
            min=strict(found.min),
            max=strict(found.max),
            sum=strict(found.sum),
            sum_squares=strict(found.sum_squares),
            edges=_short_edges(found.edges),
            counts=found.counts.tolist(),
        )
        for name, found in histograms.items()
    )


def _short_edges(edges: NDArray[np.float64]) -> list[float]:
    """Keep only the ends of evenly spaced edges, which would be most of the file."""
    ends = [float(edges[0]), float(edges[-1])]
    error = np.abs(edges - full_edges(ends, len(edges) - 1)).max()
    return ends if error <= 1e-6 * (float(edges[1]) - ends[0]) else edges.tolist()


def full_edges(edges: list[float], bins: int) -> NDArray[np.float64]:
    """Return all of a record's edges."""
    if len(edges) > 2:
        return np.array(edges, dtype=np.float64)
    share = _shares(bins)
    return edges[0] * (1 - share) + edges[1] * share  # the ends' difference can overflow


@cache
def _shares(bins: int) -> NDArray[np.float64]:
    return np.linspace(0.0, 1.0, bins + 1)


def parse(lines: Iterable[bytes], source: object) -> Iterable[dict[str, Any]]:
    """Yield the records, passing over any line that a kill cut short."""
    for text in lines:
        try:
            record = json.loads(text)
        except ValueError:
            continue
        version = record.get("format_version") if isinstance(record, dict) else None
        if version != FORMAT_VERSION:
            check_format_version(str(source), version, FORMAT_VERSION)
        yield record


class LinesFile:
    """A file that is only appended to, and is closed between writes so that a kill loses none."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._filesystem = get_filesystem(path)
        self._ends_cleanly = False
        self._appends: bool | None = None

    def append(self, lines: str) -> None:
        """Add whole lines, starting a new one if the last was cut short."""
        if not self._ends_cleanly and self._last_byte() not in (b"", b"\n"):
            lines = "\n" + lines
        self._ends_cleanly = False  # and stays so if the disk fills up half-way
        if self._appends is None:
            self._appends = can_append(self.path.rpartition("/")[0])
            if not self._filesystem.exists(self.path):  # not every store appends to nothing
                self._filesystem.touch(self.path, truncate=False)
        if self._appends:
            with self._filesystem.open(self.path, "ab") as file:
                file.write(lines.encode())
        else:  # such a store shows an upload only once it is whole
            earlier = self._filesystem.cat_file(self.path) if self._last_byte() else b""
            self._filesystem.pipe_file(self.path, earlier + lines.encode())
        self._ends_cleanly = True

    def _last_byte(self) -> bytes:
        if not self._filesystem.exists(self.path) or not self._filesystem.size(self.path):
            return b""
        return bytes(self._filesystem.cat_file(self.path, start=-1))
