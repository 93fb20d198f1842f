"""Read as much of ``summaries.jsonl`` as a page can show."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_ext.report._restarts import Restarts
from lightning_ext.writers import FORMAT_VERSION, SUMMARIES_FILE, parse

Record = dict[str, Any]

_HISTOGRAMS_IN_ALL = 10_000
_HISTOGRAMS_OF_ONE = 80
# Most of the file is histograms that the page has no room for. Their start says enough to choose.
_HISTOGRAM_WITH_NO_NAN = re.compile(
    rb'\{"format_version":%d,"step":(\d+),"kind":"histogram","name":("[^"\\]*"),'
    rb'"nan_count":0,' % FORMAT_VERSION
)


@dataclass
class Summaries:
    """Records by name, in order of step.

    Attributes:
        histograms: Evenly spaced ones, and the first that holds a NaN.
        texts: Each distinct text.
        tables: The first, the one at the step asked for, and the last.
        images: The last.
    """

    histograms: dict[str, list[Record]] = field(default_factory=dict)
    texts: dict[str, list[Record]] = field(default_factory=dict)
    tables: dict[str, list[Record]] = field(default_factory=dict)
    images: dict[str, list[Record]] = field(default_factory=dict)


def read_summaries(
    folder: Path, restarts: Restarts, keep_step: int | None, *, texts_only: bool = False
) -> Summaries:
    """Read the side file, if there is one, keeping the tables of ``keep_step`` too."""
    path, found = folder / SUMMARIES_FILE, Summaries()
    if not path.is_file():
        return found
    offsets: dict[bytes, dict[int, int]] = defaultdict(dict)
    first_bad: dict[bytes, int] = {}
    texts: dict[str, dict[str, Record]] = defaultdict(dict)
    with path.open("rb") as file:
        end = 0
        for line in file:
            start, end = end, end + len(line)
            if texts_only and b'"text"' not in line[:80]:
                continue
            limit = restarts.step_limit(SUMMARIES_FILE, start) if restarts.records else math.inf
            if line.endswith(b"]}\n") and (match := _HISTOGRAM_WITH_NO_NAN.match(line)):
                if int(match[1]) < limit:
                    offsets[match[2]][int(match[1])] = start
                continue
            for record in (record for record in parse([line], path) if record["step"] < limit):
                kind, name = record["kind"], record["name"]
                if kind == "histogram":
                    key = json.dumps(name).encode()
                    offsets[key][record["step"]] = start
                    if record["nan_count"]:
                        first_bad.setdefault(key, record["step"])
                elif kind == "text":
                    texts[name].setdefault(record["text"], record)
                elif kind == "table":
                    earlier = found.tables.get(name, [])
                    kept = [table for table in earlier[1:] if table["step"] == keep_step]
                    found.tables[name] = [*earlier[:1], *kept[-1:], record]
                elif kind == "image":
                    found.images[name] = [record]
        each = int(np.clip(_HISTOGRAMS_IN_ALL // max(len(offsets), 1), 2, _HISTOGRAMS_OF_ONE))
        for key, offset_of in offsets.items():
            steps = np.sort(list(offset_of))
            chosen = set(steps[np.linspace(0, len(steps) - 1, each).round().astype(int)].tolist())
            chosen.add(first_bad.get(key, steps[0]))
            lines = [_line_at(file, offset_of[step]) for step in sorted(chosen)]
            found.histograms[json.loads(key)] = list(parse(lines, path))
    found.texts = {name: list(records.values()) for name, records in texts.items()}
    return found


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()
