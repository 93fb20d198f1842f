"""Charts of how far a classifier's confidence can be trusted."""

import math

from lightning_ext.report._curves import Chart
from lightning_ext.report._summaries import Record
from lightning_ext.report._text import as_float, figure, numbers

_MOST_POINTS = 500


def reliability_chart(table: Record | None) -> Chart | None:
    """Return accuracy against confidence. A calibrated model lies on the diagonal."""
    if not (points := _points(table, "confidence", "accuracy", "rows")):
        return None
    confidence, accuracy, rows = zip(*points, strict=True)
    sizes = [round(4 + 12 * math.sqrt(max(count, 0) / max(*rows, 1)), 1) for count in rows]
    line = {"name": "accuracy", "role": "val", "x": numbers(confidence), "y": numbers(accuracy)}
    return {
        "type": "shares",
        "title": "Reliability diagram",
        "caption": "Below the diagonal the model is overconfident. Larger dots hold more rows.",
        "x_title": "mean confidence of a bin",
        "diagonal": "calibrated",
        "lines": [line | {"sizes": sizes}],
        "notes": [
            f"Confidence {c:.1%}: {a:.1%} of {figure(n)} rows are right" for c, a, n in points
        ],
    }


def coverage_chart(table: Record | None) -> Chart | None:
    """Return the share of rows that a threshold on confidence keeps, and their accuracy."""
    if not (points := _points(table, "confidence", "kept", "accuracy")):
        return None
    # Thresholds crowd just below 1, so they keep all their digits.
    confidence = [point[0] for point in points]
    _, kept, accuracy = map(numbers, zip(*points, strict=True))
    return {
        "type": "shares",
        "title": "When to abstain",
        "caption": "Answer only at or above a threshold: fewer rows are kept, but more are right.",
        "x_title": "threshold on confidence",
        "lines": [
            {"name": "accuracy of the kept rows", "role": "val", "x": confidence, "y": accuracy},
            {"name": "share of rows kept", "role": "train", "x": confidence, "y": kept},
        ],
        "notes": [
            f"Threshold {c:.6g} keeps {k:.1%} of the rows, and {a:.1%} of those are right"
            for c, k, a in points
        ],
    }


def _points(table: Record | None, *names: str) -> list[list[float]]:
    """Return these columns of the rows that have numbers in all, in order of the first."""
    if not table or not set(names) <= set(table["columns"]):
        return []
    columns = [table["columns"].index(name) for name in names]
    rows = ([as_float(row[column]) for column in columns] for row in table["rows"])
    points = sorted(row for row in rows if all(map(math.isfinite, row)))
    return points[:: len(points) // _MOST_POINTS + 1]
