"""A run's scores by class, entity type or column, as a short table with the worst first."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_ext._core import baselines, for_terminal, logged_keys as keys
from lightning_ext.writers import SUMMARIES_FILE

_MOST_ROWS, _LONGEST_NAME = 10, 40
_PLURALS = {keys.PER_ENTITY: "entity types", keys.PER_CLASS: "classes", keys.PER_COLUMN: "columns"}


def breakdowns(folder: str, stage: str) -> Iterator[str]:
    """Yield a table for each loader. They are read back, as another process may have made them."""
    tables = _latest_tables(f"{folder}/{SUMMARIES_FILE}", stage)
    for name, (kind, record) in tables.items():
        # A tagger's classes are the halves of its entity types.
        if kind != keys.PER_CLASS or name.replace(kind, keys.PER_ENTITY) not in tables:
            yield _shown(name, _PLURALS[kind], record["columns"], record["rows"])


def _latest_tables(path: str, stage: str) -> dict[str, tuple[str, Any]]:
    store, tables = get_filesystem(path), {}
    wanted = re.compile(rf'"kind":"table","name":"[^"]*\b{stage}/({"|".join(_PLURALS)})\b'.encode())
    if store.exists(path):
        with store.open(path, "rb") as file:
            for line in file:
                if (match := wanted.search(line, 0, 300)) and line.endswith(b"}\n"):
                    record = json.loads(line)
                    tables[record["name"]] = match[1].decode(), record
    return tables


def _shown(name: str, plural: str, columns: list[str], rows: list[list[Any]]) -> str:
    named = [dict(zip(columns, row, strict=True)) for row in rows]
    present = sorted((row for row in named if row.get("support", 1)), key=baselines.worst_first)
    cells = [columns, *([_cell(cell) for cell in row.values()] for row in present[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(["", first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for first, *others in cells
    ]
    if (hidden := len(present) - _MOST_ROWS) > 0:
        lines.append(f"  ... and {hidden:,} more of {len(present):,} {plural}: see the report.")
    if absent := len(rows) - len(present):
        lines.append(f"  Left out, with no example here: {absent:,} of {len(rows):,} {plural}.")
    return for_terminal("\n".join([f"{name}, worst first:", *lines]))


def shown_score(score: float) -> str:
    """Return a score with four decimals, or with four digits if it is very small or large."""
    return f"{score:.4f}" if score == 0 or 0.001 <= abs(score) < 1e6 else f"{score:.4g}"


def _cell(cell: object) -> str:
    if isinstance(cell, float):
        return shown_score(cell)
    text = "-" if cell is None else " ".join(str(cell).split())
    half = _LONGEST_NAME // 2 - 1  # long names often differ at the end alone
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}..{text[-half:]}"
