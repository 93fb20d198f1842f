"""Lay a run out as HTML. The template escapes all text, and ``page.js`` draws the charts."""

import math
from importlib.resources import files
from typing import Any

import numpy as np

from lightning_ext._core import logged_keys
from lightning_ext.report._curves import Chart, metric_charts, split_name
from lightning_ext.report._layers import flow_chart, layer_charts, layer_of
from lightning_ext.report._run import Run
from lightning_ext.report._samples import results, samples, shortened

_POINTS_IN_ALL = 150_000
_MOST_TILES = 24


def render(run: Run) -> str:
    """Return the whole page, with its script, style and data inside it."""
    import jinja2
    from plotly.offline import get_plotlyjs

    points = int(np.clip(_POINTS_IN_ALL // max(len(run.scalars), 1), 8, 1500))
    of_layers = {name: series for name, series in run.scalars.items() if layer_of(name)}
    others = {name: series for name, series in run.scalars.items() if name not in of_layers}
    loss, metrics = metric_charts(others, points)
    shown, left_out = samples(run.summaries, run.folder)
    not_finite = run.not_finite()
    charts: list[Chart] = []

    def chart_number(chart: Chart) -> int:
        charts.append(chart)
        return len(charts) - 1

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(figure=figure, shortened=shortened)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    best = run.checkpoint
    return environment.from_string(_asset("page.html")).render(
        title="/".join(run.folder.resolve().parts[-2:]),
        progress=_progress(run),
        cut_short=run.cut_short(),
        tiles=_tiles(run),
        findings=[t for key in logged_keys.FINDINGS for t in run.summaries.texts.get(key, [])],
        not_finite=sorted((steps[0], name) for name, steps in not_finite.items()),
        loss=loss,
        checkpoint=best,
        marker=best and {"step": best.step, "title": best.title.lower()},
        metrics=metrics,
        flow=flow_chart(run.summaries),
        layers=layer_charts(run.summaries.histograms, of_layers, not_finite, points),
        results=results(run.summaries, best.step if best else None),
        samples=shown,
        left_out=left_out,
        settings=run.settings,
        chart_number=chart_number,
        charts=charts,
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), _asset("charts.js"), _asset("page.js")],
    )


def figure(value: object) -> str:
    """Format a number or a table's cell for reading.

    Example:
        >>> figure(0.123456), figure(12000), figure(3e-7), figure(None)
        ('0.1235', '12,000', '3e-07', '')
    """
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if math.isfinite(value) and (isinstance(value, int) or 1e3 <= abs(value) < 1e9):
        return f"{round(value):,}"
    return f"{value:.4g}"


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _progress(run: Run) -> str:
    steps = [int(series.steps[-1]) for series in run.scalars.values()]
    for kind in vars(run.summaries).values():
        steps += [record["step"] for records in kind.values() for record in records[-1:]]
    if not steps:
        return "Nothing has been logged yet"
    return f"Logged up to step {max(steps):,}"


def _tiles(run: Run) -> list[dict[str, Any]]:
    """Return the headline figures: test results, then validation, then the training loss."""
    parts = {name: split_name(name) for name in sorted(run.scalars)}
    chosen = [
        (stage, name)
        for stage in ("test", "val")
        for name, (found, _, variant) in parts.items()
        if found == stage and variant != "step"
    ][:_MOST_TILES]
    losses = [name for name, part in parts.items() if part[:2] in (("train", "loss"), ("", "loss"))]
    losses.sort(key=lambda name: ("avg", "epoch", "", "step").index(parts[name][2]))
    tiles = []
    for stage, name in chosen + [("train", name) for name in losses[:1]]:
        series = run.scalars[name]
        index, note = -1, f"step {series.steps[-1]:,}"
        if stage == "val" and run.checkpoint and run.checkpoint.step in series.steps:
            index = int(np.searchsorted(series.steps, run.checkpoint.step))
            note = run.checkpoint.title.lower()
        value = float(series.values[index])
        tiles.append({"name": name, "value": value, "note": note, "stage": stage})
    return tiles
