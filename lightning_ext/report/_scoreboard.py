"""The comparison's tables of scores, and the sentence that names the best run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_ext.report._differences import UNSET, Columns, without_seeds
from lightning_ext.report._names import direction, loss_names, split_name
from lightning_ext.report._run import Run
from lightning_ext.report._tables import Cell, Table
from lightning_ext.report._text import figure, shortened
from lightning_ext.report._verdict import Verdict, judge, ranked_scores

_MOST_SCORES = 6  # for each stage
_MOST_SETTINGS = 6  # beside the scores; all are in a table of their own

_Cells = dict[str, list[Cell]]


@dataclass(frozen=True)
class Scoreboard:
    """Runs with their names, the settings that differ, and their groups by seed."""

    runs: list[Run]
    names: list[str]
    settings: Columns
    groups: list[list[int]]

    def scores(self) -> list[str]:
        """Return the names of the scores. Runs are ranked by the first, which most have."""
        logged = list(dict.fromkeys(name for run in self.runs for name in run.scalars))
        names = []
        for stage in ("val", "test"):
            ranked = ranked_scores(logged, stage)
            ranked.sort(key=lambda name: -sum(name in run.scalars for run in self.runs))
            names += list(dict.fromkeys(ranked[:_MOST_SCORES] + loss_names(ranked, stage)[:1]))
        names += loss_names(logged, "train", "")[:1]
        return names or [name for name in logged if direction(name)][:_MOST_SCORES]

    def values(self, name: str, members: Sequence[int]) -> list[float]:
        """Return the finite results of these runs."""
        runs = (self.runs[index] for index in members)
        values = (run.result(name)[1] for run in runs if name in run.scalars)
        return [value for value in values if math.isfinite(value)]

    def ranked(self, groups: list[list[int]]) -> list[list[int]]:
        """Return groups of runs, best first by their mean of the first score."""

        def rank(members: list[int]) -> float:
            values = self.values(name, members)
            return -direction(name) * float(np.mean(values)) if values else math.inf

        name = next(iter(self.scores()), "")
        return sorted(groups, key=rank)

    def label(self, members: list[int]) -> str:
        """Return what tells a group from the others."""
        settings = without_seeds(self.settings).items()
        words = ", ".join(f"{name}={values[members[0]]}" for name, values in settings)
        if members[1:] and not words:
            return "all seeds"
        if members[1:] and len(words) <= 60:
            return words
        return self.names[members[0]] + f" and {len(members) - 1} more" * bool(members[1:])

    def run_table(self, links: list[str]) -> Table:
        """Return a row for each run. ``links`` lead to their reports, where there are any."""
        groups = self.ranked([[index] for index in range(len(self.runs))])
        runs = [self.runs[index] for [index] in groups]
        verdicts = [judge(run) or Verdict("", "") for run in runs]
        before = {
            "run": [Cell(self.names[index], link=links[index]) for [index] in groups],
            "outcome": [Cell(verdict.label, style=verdict.tone) for verdict in verdicts],
        }
        after = {
            "epochs run": [_count(run.epochs.count) for run in runs],
            "last step": [_count(run.last_step) for run in runs],
        }
        known = {name: c for name, c in after.items() if any(cell.text != UNSET for cell in c)}
        return self._table(groups, self.settings, before, known)

    def seed_table(self) -> Table | None:
        """Return a row for each group, if any has several seeds."""
        if len(self.groups) == len(self.runs):
            return None
        groups = self.ranked(self.groups)
        before = {
            "runs": [Cell(", ".join(self.names[index] for index in group)) for group in groups],
            "n": [_count(len(members)) for members in groups],
        }
        return self._table(groups, without_seeds(self.settings), before, {})

    def settings_table(self) -> Table | None:
        """Return every setting that differs, if they are too many to stand beside the scores."""
        if len(self.settings) <= _MOST_SETTINGS:
            return None
        rows = [[Cell(name), *map(_setting, values)] for name, values in self.settings.items()]
        return Table(["setting", *self.names], rows, len(rows))

    def _table(
        self, groups: list[list[int]], settings: Columns, before: _Cells, after: _Cells
    ) -> Table:
        """Put the first score ahead of the settings, so that a narrow window still shows it."""
        names = self.scores()
        scores = [(name, self._column(name, groups)) for name in names]
        shown = [
            (name, [_setting(values[members[0]]) for members in groups])
            for name, values in list(settings.items())[:_MOST_SETTINGS]
        ]
        columns = [*before.items(), *scores[:1], *shown, *scores[1:], *after.items()]
        rows = [[cells[row] for _, cells in columns] for row in range(len(groups))]
        sign = direction(names[0]) if names else 0
        order = (len(before), sign > 0) if sign else None
        return Table([name for name, _ in columns], rows, len(rows), order)

    def _column(self, name: str, groups: list[list[int]]) -> list[Cell]:
        found = [self.values(name, members) for members in groups]
        merits = [direction(name) * np.mean(values) for values in found if values]
        cells = []
        for members, values in zip(groups, found, strict=True):
            if not values:
                is_logged = any(name in self.runs[index].scalars for index in members)
                cells.append(Cell("NaN" if is_logged else UNSET, style="number"))
                continue
            mean = float(np.mean(values))
            is_best = direction(name) * mean == max(merits) > min(merits)
            text = _spread(values) + f" (n={len(values)})" * (len(values) < len(members))
            cells.append(Cell(text, mean, "number best" if is_best else "number"))
        return cells

    def summary(self) -> str:
        """Name the best run, and the best settings where there are seeds to average over."""
        name = next(iter(self.scores()), "")
        [best] = self.ranked([[index] for index in range(len(self.runs))])[0]
        if not direction(name) or not (values := self.values(name, [best])):
            return ""
        ties = sum(self.values(name, [index]) == values for index in range(len(self.runs))) - 1
        text = f"The best run by {name} is {self.names[best]}, with {figure(values[0])}"
        text += f", level with {ties} more." if ties else "."
        if (
            split_name(name)[0] == "val"
            and (constant := self.runs[best].constant(name)) is not None
        ):
            text = f"{text[:-1]} (a constant answer gets {figure(constant)})."
        groups = [members for members in self.ranked(self.groups) if self.values(name, members)]
        first, *others = (self.values(name, members) for members in groups)
        if len(first) < 2:
            return text
        if not others:
            return f"{text} Over {len(first)} seeds it is {_spread(first)}."
        text += f" Over seeds the best is {self.label(groups[0])}, with {_spread(first)}"
        spread = max(np.std(values, ddof=1) for values in (first, others[0]) if values[1:])
        is_close = abs(np.mean(first) - np.mean(others[0])) <= spread
        return text + (", but its lead is within the spread." if is_close else ".")


def _spread(values: list[float]) -> str:
    mean = figure(float(np.mean(values)))
    return f"{mean} ± {figure(float(f'{np.std(values, ddof=1):.2g}'))}" if values[1:] else mean


def _count(count: int | None) -> Cell:
    return Cell(UNSET if count is None else figure(count), count, "number")


def _setting(text: str) -> Cell:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    return Cell(shortened(text, 120), value if math.isfinite(value) else None, "setting")
