"""Sort any module's scalars and histograms into charts, by what their names say."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_ext._utils import baselines, keys
from lightning_ext.report._html import distinct_labels, figure, numbers
from lightning_ext.report._logs import Record, Series, Summaries
from lightning_ext.report._names import (
    direction,
    is_rate,
    layer_of,
    loss_names,
    split_name,
    tensor_parts,
)
from lightning_ext.report._run import Run
from lightning_ext.writers import full_edges

Chart = dict[str, Any]

_TOO_FEW_TO_SMOOTH = 30
_LOSS_POINTS = 3000
_FAR_BETTER = 0.5  # the share of the way from a constant's score to a perfect one

_QUANTILES = np.array([0, 0.05, 0.25, 0.5, 0.75, 0.95, 1])
_MOST_BARS = 64
_MANY_ZEROS = 0.1  # as a share of the values, from which on they are counted apart
_SPIKE = 0.5  # the share in the two tallest bars, from which on the others would be too short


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
    return name == keys.SKIPPED_STEPS and not any(series.values.any() for series in runs)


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


def layer_charts(run: Run, points: int) -> list[dict[str, Any]]:
    """Return each layer's charts. A histogram of the user's own stands as a layer by itself."""
    histograms = run.summaries.histograms
    layers: dict[str, list[Chart]] = defaultdict(list)
    # Activations come in the order of the forward pass, and weights leave out no layer.
    first = {keys.ACTIVATIONS: 0, keys.WEIGHTS: 1}
    for name in sorted(histograms, key=lambda name: first.get(name.partition("/")[0], 2)):
        if histograms[name]:
            layers[layer_of(name) or name].append(_distribution(run, name))
    for charts in layers.values():
        charts.sort(key=lambda chart: _order(chart["title"]))
    for name in run.scalars:
        counts_a_tensor = name.endswith(("/nan_count", "/inf_count"))
        if (layer := layer_of(name)) and not (counts_a_tensor and name[:-10] in histograms):
            layers[layer].append(curve_chart(run, name, [name], points))
    without_gradient = _without_gradient(run)
    shown = []
    for name, charts in layers.items():
        is_bad = any(chart["title"] in run.faults.onsets for chart in charts)
        flag = "NaN/inf" if is_bad else "no gradient" if name in without_gradient else ""
        shown.append({"name": name, "charts": charts, "flag": flag})
    return shown


def _order(name: str) -> tuple[bool, int]:
    kind, tensor = tensor_parts(name) or (0, "")
    return "bias" in tensor.rpartition(".")[2], kind


def _without_gradient(run: Run) -> set[str | None]:
    """Return the layers whose gradient was missing or all zero whenever it was looked at."""
    weighted, reached = set(), set()
    for name, records in run.summaries.histograms.items():
        if name.startswith(f"{keys.WEIGHTS}/"):
            weighted.add(layer_of(name))
        elif name.startswith(f"{keys.GRADIENTS}/"):
            weighted.add(layer_of(name))
            if any(record["zero_count"] < sum(record["counts"]) for record in records):
                reached.add(layer_of(name))
    logs_gradients = any(n.startswith(keys.GRADIENTS) for n in run.summaries.histograms)
    suspects = weighted if logs_gradients else set()
    for table in run.summaries.tables.get(keys.FLOW_LAYERS, []):
        suspects |= {str(row[0]) for row in table["rows"]}
        reached |= {str(row[0]) for row in table["rows"] if row[2]}
    return suspects - reached


def _distribution(run: Run, name: str) -> Chart:
    records = run.summaries.histograms[name]
    callbacks = run.settings.get("callbacks", {}).items()
    scales = {v for k, v in callbacks if k.startswith("HistogramSummary") and k.endswith(".scale")}
    is_log = scales == {"log"} and bool(layer_of(name))
    zeros_apart = not is_log and any(
        record["zero_count"] > _MANY_ZEROS * sum(record["counts"]) for record in records
    )
    infinities = run.scalars.get(f"{name}/inf_count")
    quantiles, bars, notes = [], [], []
    for record in records:
        counts, note = np.array(record["counts"]), []
        edges, total = full_edges(record["edges"], len(counts)), int(counts.sum())
        bad = record["nan_count"]
        if infinities is not None:
            bad += int(infinities.values[infinities.steps == record["step"]].sum())
        if bad:
            note.append(f"{bad:,} of {bad + total:,} values are NaN or infinite")
        elif run.faults.is_dead_at(record["step"]):
            note.append("the run is dead by now")
        if zeros_apart and record["zero_count"] == total > 0:
            note.append("all values are 0")
        elif zeros_apart and record["zero_count"]:
            counts = _without_zeros(counts, edges, record["zero_count"])
            note.append(f"{_percent(record['zero_count'] / total)} are 0 and left out")
        quantiles.append(numbers(_quantiles(record, counts, edges)))
        heights, is_spiked = _heights(counts)
        is_finite = not (bad or run.faults.is_dead_at(record["step"]))
        bars.append([*numbers(edges[[0, -1]]), heights, int(is_spiked), int(is_finite)])
        notes.append("; ".join(note))
    return {
        "type": "distribution",
        "title": name,
        "x": [record["step"] for record in records],
        "quantiles": list(zip(*quantiles, strict=True)),
        "bars": bars,
        "notes": notes,
        "marks": fault_marks(run, [name]),
    } | ({"y_title": "log10 |x|"} if is_log else {})


def _percent(share: float) -> str:
    return "over 99.9%" if share > 0.999 else f"{share:.1%}"


def _without_zeros(counts: Any, edges: Any, zeros: int) -> Any:
    """Take them from their bin. Where zero is an edge, rounding decided which that is."""
    near = int(np.searchsorted(edges, 0))
    bins = np.clip([near - 1, near], 0, len(counts) - 1)
    if edges[0] < 0 < edges[-1] and min(abs(edges[near - 1 : near + 1])) > 1e-3 * np.diff(edges)[0]:
        bins = bins[:1]
    index, counts = bins[counts[bins].argmax()], counts.copy()
    counts[index] = max(counts[index] - zeros, 0)
    return counts


def _heights(counts: Any) -> tuple[list[int], bool]:
    """Return the bars from 0 to 99, and whether they show the logarithms of the counts."""
    merged = np.add.reduceat(counts, np.arange(0, len(counts), -(-len(counts) // _MOST_BARS)))
    tallest = np.sort(merged)[-2:]
    is_spiked = bool(tallest.sum() > _SPIKE * merged.sum() and merged.sum() > 100)
    heights = np.log1p(merged) if is_spiked else merged
    # Rounded up, so that a lone outlier still shows.
    return np.ceil(heights * (99 / max(heights.max(), 1))).astype(int).tolist(), is_spiked


def _quantiles(record: Record, counts: Any, edges: Any) -> list[float]:
    """Estimate quantiles, taking a bin's values to be evenly spread in it."""
    below = counts.cumsum()
    if not below[-1]:
        return [math.nan] * len(_QUANTILES)
    ranks = _QUANTILES * below[-1]
    bins = np.searchsorted(below, ranks.clip(min=0.5))
    share = 1 - (below[bins] - ranks) / counts[bins]
    values = edges[bins] * (1 - share) + edges[bins + 1] * share
    return list(values.clip(float(record["min"]), float(record["max"])))


def flow_chart(summaries: Summaries) -> Chart | None:
    """Return gradient size by layer at the first and last check."""
    tables = summaries.tables.get(keys.FLOW_LAYERS)
    if not tables or not tables[-1]["rows"]:
        return None
    names = [str(row[0]) for row in tables[-1]["rows"]]
    checks = []
    for table in {table["step"]: table for table in (tables[0], tables[-1])}.values():
        rows = {str(row[0]): row for row in table["rows"]}
        rms, peak = (
            numbers(_number(rows[name][column]) if name in rows else math.nan for name in names)
            for column in (1, 2)
        )
        checks.append({"step": table["step"], "rms": rms, "max": peak})
    chart = {"type": "flow", "title": "Gradient size by layer", "checks": checks}
    return chart | {"layers": names, "labels": distinct_labels(names, 26)}


def _number(cell: Any) -> float:
    return math.nan if cell is None else float(cell)
