"""Put together the comparison of several runs."""

import os
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from lightning_ext.report._curves import (
    Chart,
    is_idle,
    is_per_step,
    line,
    reference_line,
    smoothing_window,
)
from lightning_ext.report._differences import differences, run_names, seed_groups
from lightning_ext.report._headline import subject
from lightning_ext.report._html import render
from lightning_ext.report._names import direction, is_rate, layer_of, loss_names, split_name
from lightning_ext.report._run import REPORT_FILE, Run
from lightning_ext.report._scoreboard import Scoreboard
from lightning_ext.report._series import Series
from lightning_ext.report._text import numbers

_POINTS_IN_ALL = 300_000  # about 15 bytes each
_MOST_POINTS, _FEWEST_POINTS = 1000, 20
_MOST_CHARTS = 40


def comparison_page(runs: list[Run], folder: Path) -> str:
    """Return the page as HTML. It will lie in ``folder``, from where it links to the reports."""
    settings = differences(runs)
    board = Scoreboard(runs, run_names(runs), settings, seed_groups(settings, len(runs)))
    names = _charted(board)
    shown = names[:_MOST_CHARTS]
    points = np.clip(_POINTS_IN_ALL // (len(runs) * len(shown) or 1), _FEWEST_POINTS, _MOST_POINTS)
    subjects = {subject(run) for run in runs}
    days = sorted({run.started().date() for run in runs})
    dates = " to ".join(f"{day.day} {day:%b %Y}" for day in dict.fromkeys([days[0], days[-1]]))
    longest = max((run.epochs.spans for run in runs), key=len)
    same_epochs = all(run.epochs.spans == longest[: len(run.epochs.spans)] for run in runs)
    return render(
        "comparison.html",
        {"epochs": longest if same_epochs and len(longest) < 10_000 else []},
        title=f"{len(runs)} runs" + (f" of {min(subjects)}" if len(subjects) == 1 else ""),
        subtitle=dates,
        summary=board.summary(),
        runs=board.run_table([_report_link(run, folder) for run in runs]),
        seeds=board.seed_table(),
        settings=board.settings_table(),
        differs=bool(settings),
        charts=[_overlay(board, name, int(points)) for name in shown],
        left_out=names[_MOST_CHARTS:],
    )


def _report_link(run: Run, folder: Path) -> str:
    if not (report := run.folder / REPORT_FILE).is_file():
        return ""
    try:
        return quote(Path(os.path.relpath(report, folder)).as_posix())
    except ValueError:  # on another of Windows's drives
        return report.resolve().as_uri()


def _charted(board: Scoreboard) -> list[str]:
    """Return the series to overlay: scores, then losses and learning rates, then all others."""
    everyone = [run.scalars for run in board.runs]
    names = dict.fromkeys(
        name for scalars in everyone for name, s in scalars.items() if s.steps[1:].size
    )
    leading = [
        *board.scores()[:1],
        *loss_names(names, "val")[:1],
        *loss_names(names, "train", "")[:1],
    ]

    def rank(name: str) -> tuple[int, bool, bool]:
        place = leading.index(name) if name in leading else len(leading)
        return place, not is_rate(name), split_name(name)[0] != "val"

    def is_shown(name: str) -> bool:
        logged = (scalars[name] for scalars in everyone if name in scalars)
        return name != "epoch" and not layer_of(name) and not is_idle(name, logged)

    return sorted(filter(is_shown, names), key=rank)


def _overlay(board: Scoreboard, name: str, points: int) -> Chart:
    """Return one series of all runs. A group has one colour, and also a curve of its mean."""
    found = {i: run.scalars[name] for i, run in enumerate(board.runs) if name in run.scalars}
    window = smoothing_window(max(found.values(), key=lambda series: len(series.steps)))
    title = name
    is_noisy = is_per_step(name) or (split_name(name)[2] == "avg" and (window or 0) > 50)
    if window and is_noisy and direction(name):  # or the noise would hide the other runs
        found = {index: series.smoothed(window) for index, series in found.items()}
        title += f", mean of the last {window} points"
    lines, means = [], []
    for hue, members in enumerate(board.groups):
        present = [index for index in members if index in found]
        for index in present:
            # With a single group there is no need to spend the colours on groups.
            style = (
                {"hue": hue, "dash": members.index(index)} if board.groups[1:] else {"hue": index}
            )
            lines.append(line(board.names[index], found[index], points, **style))
        if present and len(board.groups) < len(board.runs):
            series = [found[index] for index in present]
            means.append(_mean(board.label(members), series, points // 3) | {"hue": hue})
    constants = {board.runs[index].constant(name) for index in found}
    constant = constants.pop() if len(constants) == 1 else None
    chart = {"type": "curves", "title": title, "lines": lines, "means": means, "marks": []}
    return chart | reference_line(name, constant, found.values())


def _mean(name: str, members: list[Series], points: int) -> dict[str, Any]:
    """Return the mean and the standard deviation, at the steps that all these runs logged."""
    steps = reduce(np.intersect1d, [series.steps for series in members])
    if len(steps) > points:
        steps = steps[np.linspace(0, len(steps) - 1, points).round().astype(int)]
    values = np.array([series.values[np.searchsorted(series.steps, steps)] for series in members])
    with np.errstate(all="ignore"):
        mean = values.mean(0)
        spread = {"spread": numbers(values.std(0, ddof=1).tolist())} if members[1:] else {}
    return {"name": name, "x": steps.tolist(), "y": numbers(mean.tolist())} | spread
