"""Histograms over time, grouped by layer, and the gradient's size from layer to layer."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_ext._core import logged_keys
from lightning_ext.report._curves import Chart, line, numbers
from lightning_ext.report._scalars import Series
from lightning_ext.report._summaries import Record, Summaries
from lightning_ext.writers import full_edges

_KINDS = (logged_keys.WEIGHTS, logged_keys.GRADIENTS, logged_keys.ACTIVATIONS, logged_keys.UPDATES)
_TENSOR = re.compile(f"({'|'.join(_KINDS)})/([^/]+)(/.*)?")
_QUANTILES = np.array([0, 0.05, 0.25, 0.5, 0.75, 0.95, 1])
_MOST_BARS = 64


def layer_of(name: str) -> str | None:
    """Return the module that a series of ``HistogramSummary`` is about, or ``None`` for others.

    Example:
        >>> layer_of("gradients/encoder.0.bias"), layer_of("activations/encoder.0")
        ('encoder.0', 'encoder.0')
    """
    match = _TENSOR.fullmatch(name)
    if not match or name == logged_keys.GLOBAL_NORM:
        return None
    return match[2] if match[1] == "activations" else match[2].rpartition(".")[0] or match[2]


def layer_charts(
    histograms: Mapping[str, list[Record]],
    scalars: Mapping[str, Series],
    not_finite: Mapping[str, list[int]],
    points: int,
) -> list[dict[str, Any]]:
    """Return each layer's charts. A histogram of the user's own stands as a layer by itself."""
    layers: dict[str, list[Chart]] = defaultdict(list)
    # Activations come in the order of the forward pass, and weights leave out no layer.
    first = {"activations": 0, "weights": 1}
    for name in sorted(histograms, key=lambda name: first.get(name.partition("/")[0], 2)):
        if records := histograms[name]:
            chart = _distribution(name, records) | {"bad": not_finite.get(name, [])}
            layers[layer_of(name) or name].append(chart)
    for charts in layers.values():
        charts.sort(key=lambda chart: _order(chart["title"]))
    for name, series in scalars.items():
        if name.endswith(("/nan_count", "/inf_count")) and name.rpartition("/")[0] in histograms:
            continue  # marked on the histogram
        lines = [line(name, series, points, "train")]
        layers[layer_of(name) or name].append({"type": "curves", "title": name, "lines": lines})
    return [
        {"name": name, "charts": charts, "bad": any(chart.get("bad") for chart in charts)}
        for name, charts in layers.items()
    ]


def _order(name: str) -> tuple[bool, int]:
    match = _TENSOR.fullmatch(name)
    return (
        (False, 0) if not match else ("bias" in match[2].rpartition(".")[2], _KINDS.index(match[1]))
    )


def _distribution(name: str, records: list[Record]) -> Chart:
    quantiles, bars = [], []
    for record in records:
        counts = np.array(record["counts"])
        edges = full_edges(record["edges"], len(counts))
        quantiles.append(numbers(_quantiles(record, counts, edges)))
        merged = np.add.reduceat(counts, np.arange(0, len(counts), -(-len(counts) // _MOST_BARS)))
        # Rounded up, so that a lone outlier still shows.
        heights = np.ceil(merged * (99 / max(merged.max(), 1))).astype(int).tolist()
        bars.append([*numbers(edges[[0, -1]]), heights])
    return {
        "type": "distribution",
        "title": name,
        "x": [record["step"] for record in records],
        "quantiles": list(zip(*quantiles, strict=True)),
        "bars": bars,
    }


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
    tables = summaries.tables.get(logged_keys.FLOW_LAYERS)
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
    return {"type": "flow", "layers": names, "checks": checks}


def _number(cell: Any) -> float:
    return math.nan if cell is None else float(cell)
