"""A confusion matrix that stays readable with many classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MAX_CLASSES = 100
_LONGEST_NAME = 32


def draw_confusion(pairs: Mapping[tuple[int, int], int], labels: Sequence[str]) -> Any:
    """Return a figure: right answers in blue, mistakes in red, each by its share of its row.

    Args:
        pairs: How often each label got each prediction, by their indices.
        labels: The class names.
    """
    from matplotlib.figure import Figure

    label, predicted, count = np.array([(*pair, count) for pair, count in pairs.items()]).T
    title = f"{count[label == predicted].sum():,} of {count.sum():,} right"
    shown = np.arange(len(labels))
    if len(labels) > _MAX_CLASSES:
        wrong = count * (label != predicted)
        errors = np.bincount(label, wrong, len(labels)) + np.bincount(predicted, wrong, len(labels))
        shown = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CLASSES])
        title += f". The {_MAX_CLASSES} most confused of {len(labels):,} classes"
    indices = shown.tolist()
    counts = np.array([[pairs.get((row, column), 0) for column in indices] for row in indices])
    shares = counts / np.bincount(label, count, len(labels))[shown, None].clip(min=1)
    names = [_shorten(labels[index]) for index in indices]

    cell = 0.55 if len(shown) <= 12 else 0.2  # inches
    font = 10 if len(shown) <= 12 else 7
    side = max(cell * len(shown), 2.5)
    margin = 0.7 + max(map(len, names)) * font / 115
    size = side + margin + 0.5
    figure = Figure(figsize=(size, size), dpi=100)
    axes = figure.add_axes((margin / size, margin / size, side / size, side / size))
    # The square root keeps a single mistake visible beside a full diagonal.
    signed = np.sqrt(shares) * (2 * np.eye(len(shown)) - 1)
    axes.imshow(signed, cmap="RdBu", vmin=-1.2, vmax=1.2)
    axes.set_xticks(range(len(shown)), names, rotation=90, fontsize=font, parse_math=False)
    axes.set_yticks(range(len(shown)), names, fontsize=font, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="Label", title=title)
    axes.tick_params(length=0)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        number = str(counts[row, column])
        axes.text(column, row, number, ha="center", va="center", fontsize=font - 1, color=colour)
    return figure


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
