"""Sort any module's scalars into charts, by what their names say."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_ext._core import baselines, logged_keys
from lightning_ext.report._names import direction, is_rate, layer_of, loss_names, split_name
from lightning_ext.report._run import Run
from lightning_ext.report._series import Series
from lightning_ext.report._text import figure, numbers

Chart = dict[str, Any]

_TOO_FEW_TO_SMOOTH = 30
_LOSS_POINTS = 3000
_FAR_BETTER = 0.5  # the share of the way from a constant's score to a perfect one


def line(name: str, series: Series, points: int, **style: Any) -> dict[str, Any]:
    """Return one curve, thinned to about ``points``."""
    shown = series.thinned(points)
    return {"name": name, "x": shown.steps.tolist(), "y": numbers(shown.values.tolist()), **style}


def smoothing_window(series: Series) -> int | None:
    """Return over how many points to average a noisy curve, if it has enough."""
    count = len(series.steps)
    return min(max(count // 40, 5), 500) if count >= _TOO_FEW_TO_SMOOTH else None


def is_per_step(name: str) -> bool:
    """Say whether a series holds the values of single training batches."""
    stage, _, variant = split_name(name)
    return stage in ("train", "") and variant in ("", "step")


def is_idle(name: str, runs: Iterable[Series]) -> bool:
    """Say whether this is the guard's count of skipped steps, and it has skipped none."""
    return name == logged_keys.SKIPPED_STEPS and not any(series.values.any() for series in runs)


def fault_marks(run: Run, names: Iterable[str]) -> list[dict[str, Any]]:
    """Return a mark for each step at which one of these series began to be NaN or infinite."""
    onsets = [onset for name in names for onset in run.faults.onsets.get(name, [])]
    death = run.faults.death
    exact = {o.step: o.earliest == o.step for o in onsets if not run.faults.is_dead_at(o.step)}
    marks = [
        {"step": step, "label": f"NaN or inf {'at' if exact[step] else 'by'} step {step:,}"}
        for step in sorted(exact)
    ]
    if death:
        marks.append({"step": death.step, "label": death.as_death})
    return [mark | {"color": "bad"} for mark in marks]


def metric_charts(run: Run, points: int) -> tuple[Chart | None, list[Chart], list[Chart]]:
    """Return the charts of the loss, of the learning rates, and of each other metric."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, series in sorted(run.scalars.items()):
        stage, metric, _ = split_name(name)
        # A single test result is a figure for the top of the page, not a curve.
        is_figure = stage == "test" and len(series.steps) == 1
        if not (name == "epoch" or layer_of(name) or is_figure or is_idle(name, [series])):
            groups[metric].append(name)
    loss = None
    for name in loss_names([n for names in groups.values() for n in names], "train", "val", "")[:1]:
        main = split_name(name)[1]
        loss = curve_chart(run, main, groups.pop(main), _LOSS_POINTS, smooth=True)
    rates: list[Chart] = []
    others: list[Chart] = []
    for metric in sorted(groups, key=lambda m: all(split_name(n)[0] != "val" for n in groups[m])):
        chart = curve_chart(run, metric, groups[metric], points)
        (rates if is_rate(metric) else others).append(chart)
    return loss, rates, others


def curve_chart(
    run: Run, metric: str, names: list[str], points: int, smooth: bool = False
) -> Chart:
    """Return a metric's stages as one chart, with the checkpoint and a constant answer's score."""
    has_average = any(split_name(name)[2] == "avg" for name in names)
    lines = []
    for name in names:
        (stage, _, variant), series = split_name(name), run.scalars[name]
        window = smoothing_window(series) if smooth and not has_average else None
        if stage in ("val", "test"):
            role = stage
        elif is_per_step(name) and (has_average or window):
            role = "raw"
        else:
            role = "epoch" if variant == "epoch" else "train"
        lines.append(line(name, series, points, role=role))
        if is_per_step(name) and window:
            label = f"mean of the last {window} points"
            lines.append(line(label, series.smoothed(window), points, role="train"))
    marks = fault_marks(run, names)
    if run.checkpoint and not layer_of(names[0]):
        label = run.checkpoint.title.lower()
        marks.append({"step": run.checkpoint.step, "label": label, "color": "test"})
    validated_first = sorted(names, key=lambda name: split_name(name)[0] != "val")
    title = metric if lines[1:] else names[0]
    chart = {"type": "curves", "title": title, "lines": lines, "marks": marks}
    name = validated_first[0]
    return chart | reference_line(name, run.constant(name), [run.scalars[name]])


def reference_line(name: str, constant: float | None, runs: Iterable[Series]) -> Chart:
    """Return the part of a chart that shows a constant answer's score.

    If every point is far better, it is a caption, since a line would flatten the curves.
    """
    if constant is None:
        return {}
    values = np.concatenate([series.finite().values for series in runs])
    higher = direction(name) > 0
    worst = float(values.min() if higher else values.max()) if len(values) else constant
    if direction(name) and baselines.gain(worst, constant, higher_is_better=higher) > _FAR_BETTER:
        return {"caption": f"A constant answer gets {figure(constant)}."}
    return {"reference": {"value": constant, "label": f"constant answer: {figure(constant)}"}}
