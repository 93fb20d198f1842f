"""Find the rows that carry a fault, by running the step on halves of its batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_ext._core import count_rows, take_rows

_MOST_RUNS = 64

Severity = Callable[[Any], float]
"""Runs the step on a batch. It is above 0 if the fault shows."""


def guilty_rows(batch: Any, severity: Severity) -> list[int]:
    """Return rows that each show the fault, and without which the batch does not. Or else none."""
    count = count_rows(batch)
    if count is None or count == 1:
        return [0] if count else []

    def alone(rows: list[int]) -> float:
        return severity(take_rows(batch, rows))

    def in_place(rows: list[int]) -> float:
        """Repeat them to fill the batch, which keeps its shape and their dropout masks."""
        kept = set(rows)
        return alone([i if i in kept else rows[i % len(rows)] for i in range(count)])

    for test in (alone, in_place):
        with suppress(Exception):  # a step may well refuse a batch of another size or order
            if found := _search(count, test):
                return found
    return []


def _search(count: int, test: Callable[[list[int]], float]) -> list[int]:
    waiting, innocent, found, runs = [list(range(count))], list[int](), dict[int, float](), 0
    while waiting:
        rows = waiting.pop()
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            if (runs := runs + 1) > _MOST_RUNS:
                return []
            # Batch norm and the like need a second row.
            severity = test(sorted(half + innocent[: len(half) == 1]))
            if severity <= 0:
                innocent += half
            elif len(half) > 1:
                waiting.append(half)
            else:
                found[half[0]] = severity
    guilty = sorted(row for row, severity in found.items() if severity >= max(found.values()) / 10)
    others = sorted(set(range(count)) - set(guilty))
    return guilty if guilty and others and test(others) <= 0 else []
