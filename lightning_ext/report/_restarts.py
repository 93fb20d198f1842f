"""Tell which of a folder's records belong to a fit that a later one has replaced."""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from lightning_ext.writers import RESTARTS_FILE, parse


@dataclass(frozen=True)
class Restarts:
    """The fits that started in a used folder. Each replaces older records from its step on."""

    records: list[dict[str, Any]]

    @property
    def from_scratch(self) -> float | None:
        """When the last one that did not resume started, in Unix seconds."""
        return next((r["time"] for r in reversed(self.records) if r["step"] == 0), None)

    def step_limit(self, file: str, offset: int) -> float:
        """Return the step from which on a record at this byte of a file is outdated."""
        later = (r["step"] for r in self.records if offset < r["sizes"].get(file, 0))
        return min(later, default=math.inf)

    def next_offset(self, file: str, offset: int) -> float:
        """Return the next byte at which `step_limit` may change."""
        sizes = (record["sizes"].get(file, 0) for record in self.records)
        return min((size for size in sizes if size > offset), default=math.inf)

    def step_limit_at(self, time: float) -> float:
        """Return the same for a file that was written at this time."""
        return min((r["step"] for r in self.records if time < r["time"]), default=math.inf)


def read_restarts(folder: Path) -> Restarts:
    """Read them, if there are any."""
    if not (path := folder / RESTARTS_FILE).is_file():
        return Restarts([])
    with path.open("rb") as file:
        records = list(parse(file, path))
    for later, earlier in pairwise(reversed(records)):  # a file may have been deleted in between
        sizes = earlier["sizes"].items()
        earlier["sizes"] = {name: min(size, later["sizes"].get(name, 0)) for name, size in sizes}
    return Restarts(records)
