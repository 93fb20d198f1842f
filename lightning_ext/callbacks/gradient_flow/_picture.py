"""Gradient size by layer, as a table and as a picture."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_ext.callbacks._tracing._inventory import owner
from lightning_ext.callbacks.gradient_flow._observer import Reading, StepReport, largest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ("layer", "gradient_rms", "gradient_max")
_MOST_LABELS = 40
_LONGEST_LABEL = 44


class Profile(NamedTuple):
    """The gradient's RMS and peak in each layer at one step, ``None`` where it has none."""

    step: int
    rows: list[tuple[str, float | None, float | None]]


def profile(report: StepReport) -> Profile:
    """Pool the parameters of each module, in the order in which the model lists them."""
    layers: defaultdict[str, list[Reading]] = defaultdict(list)
    for name, reading in report.readings.items():
        if not reading.stray:
            layers[owner(name) or name].append(reading)
    rows = []
    for layer, readings in layers.items():
        top = largest([reading.peak for reading in readings])
        size = sum(reading.size for reading in readings if reading.peak is not None)
        rms = math.hypot(*(r.norm for r in readings)) / math.sqrt(size) if size else None
        rows.append((layer, rms, top))
    return Profile(report.step, rows)


def draw(latest: Profile, first: Profile) -> "Figure":
    """Draw one row a layer on a log scale, with the first check's RMS for comparison."""
    from matplotlib.figure import Figure

    names = [name for name, _, _ in latest.rows]
    rows = np.arange(len(names))
    earlier = {name: rms for name, rms, _ in first.rows}
    peaks = [peak for _, _, peak in latest.rows]
    rms, top = _decades([rms for _, rms, _ in latest.rows]), _decades(peaks)
    before = _decades([earlier.get(name) for name in names])

    stride = math.ceil(len(names) / _MOST_LABELS)
    labels = [
        name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
        for name in names[::stride]
    ]
    # Margins by arithmetic, because a layout engine draws the figure twice.
    left, height = 0.35 + 0.068 * max(map(len, labels)), 1.5 + 0.19 * max(len(labels), 5)
    width = left + 5.6
    figure = Figure(figsize=(width, height), dpi=100)
    axes = figure.add_axes((left / width, 0.55 / height, 5.3 / width, 1 - 1.3 / height))

    size = 4.5 if stride == 1 else 2
    axes.hlines(rows, rms, top, color="#9ecae1", linewidth=size / 2)
    if first.step != latest.step:
        axes.plot(before, rows, "o", ms=size, color="0.7", label=f"RMS at step {first.step}")
    axes.plot(rms, rows, "o", ms=size, color="#08519c", label="RMS")
    axes.plot(top, rows, "|", ms=size * 1.5, color="#3182bd", label="max")
    at_edge = axes.get_yaxis_transform()
    for label, marker, color, edge, marked in (
        ("none", "x", "#cb181d", 0.02, [peak is None for peak in peaks]),
        ("zero", "s", "#f16913", 0.02, [peak == 0 for peak in peaks]),
        ("NaN or inf", "D", "#6a51a3", 0.98, [not math.isfinite(peak or 0) for peak in peaks]),
    ):
        if (at := rows[marked]).size:
            x = np.full(at.size, edge)
            axes.plot(x, at, marker, ms=size + 1, color=color, label=label, transform=at_edge)

    # Plain text on a linear axis of exponents: a log axis would load the slow math typesetter.
    shown = np.concatenate([rms, top, before])
    shown = shown[np.isfinite(shown)] if np.isfinite(shown).any() else np.zeros(1)
    low, high = math.floor(shown.min()), math.ceil(shown.max())
    ticks = range(low, high + 1, math.ceil((high - low + 1) / 9))
    axes.set_xticks(ticks, [f"1e{tick}" for tick in ticks], fontsize=8)
    margin = 0.06 * max(high - low, 1)
    axes.set(xlim=(low - margin, high + margin), ylim=(len(names) - 1 + stride / 2, -stride / 2))
    axes.set_yticks(rows[::stride], labels, fontsize=8, parse_math=False)
    axes.set_xlabel("gradient size", fontsize=9)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Gradient flow at step {latest.step}", loc="left", fontsize=11, y=1, pad=28)
    legend = {"ncols": 6, "frameon": False, "handletextpad": 0.1, "columnspacing": 1, "fontsize": 8}
    axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1), **legend)
    return figure


def _decades(values: list[float | None]) -> np.ndarray:
    """Return log10, with NaN for what a log scale cannot show."""
    return np.array([math.log10(v) if v and math.isfinite(v) else math.nan for v in values])
