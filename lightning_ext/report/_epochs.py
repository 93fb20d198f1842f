"""Tell a step's epoch from the ``epoch`` that Lightning logs now and then."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_ext.report._names import split_name
from lightning_ext.report._series import Series


@dataclass(frozen=True)
class Epochs:
    """``spans`` holds ``(first step, last step, epoch)`` for the steps whose epoch is certain."""

    spans: list[tuple[int, int, int]]

    @property
    def count(self) -> int | None:
        """How many epochs were begun."""
        return self.spans[-1][2] + 1 if self.spans else None

    def at(self, step: int) -> int | None:
        """Return the epoch, counted from 0 as Lightning does."""
        index = bisect_right(self.spans, step, key=lambda span: span[0]) - 1
        return self.spans[index][2] if index >= 0 and step <= self.spans[index][1] else None

    def when(self, step: int) -> str:
        """Return the step in words, with its epoch if that is known."""
        epoch = self.at(step)
        return f"step {step:,}" + ("" if epoch is None else f" (epoch {epoch:,})")


def read_epochs(scalars: Mapping[str, Series]) -> Epochs:
    """Return the epochs of training. A test logs an ``epoch`` too, which is passed over."""
    if (logged := scalars.get("epoch")) is None:
        return Epochs([])
    parts = {name: split_name(name) for name in scalars}

    def steps_of(stage: str, variant: str = "") -> list[int]:
        names = (n for n, part in parts.items() if part[0] == stage and variant in ("", part[2]))
        return [step for name in names for step in scalars[name].steps.tolist()]

    ends = set(steps_of("train", "epoch"))
    tested = list(set(steps_of("test")) - ends)
    kept = np.isfinite(logged.values) & (logged.values >= 0) & ~np.isin(logged.steps, tested)
    steps, epochs = logged.steps[kept], logged.values[kept].astype(np.int64)
    if not len(steps):
        return Epochs([])
    if length := _only_length(steps, epochs):
        last = int(epochs[-1])
        return Epochs([(e * length, (e + 1) * length - 1, e) for e in range(last + 1)])
    spans: list[tuple[int, int, int]] = []
    changes = np.flatnonzero(np.diff(epochs)) + 1
    for start, end in zip([0, *changes], [*changes, len(steps)], strict=True):
        first, epoch = int(steps[start]), int(epochs[start])
        if not spans and not epoch:
            first = 0
        elif spans and spans[-1][1] in ends and spans[-1][2] + 1 == epoch:
            first = spans[-1][1] + 1
        spans.append((first, int(steps[end - 1]), epoch))
    return Epochs(spans)


def _only_length(steps: np.ndarray, epochs: np.ndarray) -> int | None:
    """Return the number of steps in an epoch, if just one number fits all that was logged."""
    later = epochs > 0
    if not later.any():
        return None
    least, most = (steps // (epochs + 1)).max() + 1, (steps[later] // epochs[later]).min()
    return int(least) if least == most else None
