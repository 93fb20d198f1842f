"""Sort any module's scalars into charts, by what their names say."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_ext._core import logged_keys
from lightning_ext.report._scalars import Series

Chart = dict[str, Any]

_STAGE = "(train(?:ing)?|val(?:id(?:ation)?)?|test)"
_STAGE_FIRST, _STAGE_LAST = re.compile(f"^{_STAGE}[/_. -]"), re.compile(f"[/_. -]{_STAGE}$")
_VARIANT = re.compile(rf"(?:_(step|epoch|avg))?({logged_keys.LOADER_SUFFIX}\d+)?$")
_TOO_FEW_TO_SMOOTH = 30


def split_name(name: str) -> tuple[str, str, str]:
    """Return a scalar's stage, metric and variant.

    Example:
        >>> split_name("train/loss_avg"), split_name("acc_validation")
        (('train', 'loss', 'avg'), ('val', 'acc', ''))
    """
    variant = _VARIANT.search(name)
    assert variant  # all of the pattern is optional
    metric, stage = name[: variant.start()], ""
    if match := _STAGE_FIRST.search(metric) or _STAGE_LAST.search(metric):
        metric = metric[: match.start()] + metric[match.end() :]
        stage = next(known for known in ("train", "val", "test") if match[1].startswith(known))
    return stage, metric, variant[1] or ""


def numbers(values: Iterable[float]) -> list[float | None]:
    """Return values as JSON can hold them, with no more digits than a chart shows."""
    return [float(f"{value:.5g}") if abs(value) < 1e300 else None for value in values]


def line(name: str, series: Series, points: int, role: str = "") -> dict[str, Any]:
    """Return one curve. ``bad`` holds the first steps at which it turned NaN or infinite."""
    shown = series.thinned(points)
    finite = np.isfinite(series.values)
    bad = series.steps[~finite & np.append(True, finite[:-1])]
    return {
        "name": name,
        "role": role,
        "x": shown.steps.tolist(),
        "y": numbers(shown.values.tolist()),
        "bad": bad[:20].tolist(),
    }


def metric_charts(scalars: Mapping[str, Series], points: int) -> tuple[Chart | None, list[Chart]]:
    """Return the loss's chart, and one for each other metric with all its stages together."""
    groups: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, series in sorted(scalars.items()):
        stage, metric, _ = split_name(name)
        # A single test result is a figure for the top of the page, not a curve.
        if name != "epoch" and not (stage == "test" and len(series.steps) == 1):
            groups[metric][name] = series
    losses = [metric for metric in groups if "loss" in metric.lower()]
    main = min(losses, key=lambda m: (m.lower() != "loss", -len(groups[m]), len(m)), default=None)
    loss = None if main is None else _chart(main, groups.pop(main), 3000, smooth=True)
    validated_first = sorted(
        groups, key=lambda m: all(split_name(n)[0] != "val" for n in groups[m])
    )
    return loss, [_chart(metric, groups[metric], points) for metric in validated_first]


def _chart(metric: str, group: dict[str, Series], points: int, smooth: bool = False) -> Chart:
    parts = {name: split_name(name) for name in group}
    has_average = any(variant == "avg" for _, _, variant in parts.values())
    lines = []
    for name, series in group.items():
        stage, _, variant = parts[name]
        per_step = stage in ("train", "") and variant in ("", "step")
        own_average = smooth and not has_average and len(series.steps) >= _TOO_FEW_TO_SMOOTH
        if stage in ("val", "test"):
            role = stage
        elif per_step and (has_average or own_average):
            role = "raw"
        else:
            role = "epoch" if variant == "epoch" else "train"
        lines.append(line(name, series, points, role))
        if per_step and own_average:
            window = min(max(len(series.steps) // 40, 5), 500)
            label = f"mean of the last {window} points"
            lines.append(line(label, series.smoothed(window), points, "train") | {"bad": []})
    return {"type": "curves", "title": metric if lines[1:] else lines[0]["name"], "lines": lines}
