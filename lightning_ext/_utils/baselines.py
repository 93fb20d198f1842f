"""How a score stands against that of the best constant answer."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_ext._utils import keys

MAIN_SCORES = (keys.ENTITY_F1, keys.MICRO_F1, keys.ACCURACY, keys.MAE)
"""The first of these that a run has is the one to judge it by."""

MORE_THAN_CHANCE = 0.35
"""A `gain` in macro F1 that shows a model to find a rare class. Guessing reaches up to 0.25."""

_SLIGHT_GAIN = 0.05  # a rule of thumb
_ANY_CONSTANT_GETS = {
    keys.ENTITY_F1: 0.0,
    keys.PEARSON: 0.0,
    keys.MICRO_AUROC: 0.5,
    keys.MACRO_AUROC: 0.5,
    "auroc": 0.5,
}


def of_any_constant(metric: str) -> float | None:
    """Return what every constant answer scores, if that does not depend on the data.

    Example:
        >>> of_any_constant("pearson/ozone"), of_any_constant("accuracy")
        (0.0, None)
    """
    words = (word for word in metric.split("/") if word in _ANY_CONSTANT_GETS)
    return next((_ANY_CONSTANT_GETS[word] for word in words), None)


def gain(score: float, constant: float | None, *, higher_is_better: bool) -> float:
    """Return how much of the way from a constant's score to a perfect one is covered, or NaN.

    Example:
        >>> gain(0.75, 0.5, higher_is_better=True), gain(3.0, 4.0, higher_is_better=False)
        (0.5, 0.25)
    """
    if constant is None or constant == higher_is_better:
        return math.nan
    return (score - constant) / (higher_is_better - constant)


def shortfall(covered: float) -> str:
    """Return "no better" or "hardly better" for a small `gain`, and otherwise nothing."""
    return "no better" if covered <= 0 else "hardly better" if covered < _SLIGHT_GAIN else ""


def relative_error(row: Mapping[str, Any]) -> float:
    """Return a column's error as a share of a constant's, since columns differ in unit, or NaN."""
    constant = _number(row.get(keys.CONSTANT_PREFIX + keys.MAE))
    return _number(row.get(keys.MAE)) / (constant or math.nan)


def worst_first(row: Mapping[str, Any]) -> tuple[bool, float, float]:
    """Return the sort key of a class's or column's scores. One that has none is not the worst.

    Example:
        >>> rows = [{"f1": 0.0, "support": 0}, {"f1": 0.9, "support": 5}, {"f1": 0.2, "support": 5}]
        >>> [row["f1"] for row in sorted(rows, key=worst_first)]
        [0.2, 0.9, 0.0]
    """
    if "f1" in row:
        score = _number(row["f1"])
    elif keys.CONSTANT_PREFIX + keys.MAE in row:
        score = -relative_error(row)
    else:
        score = -_number(row.get(keys.MAE))
    support = _number(row.get("support", 1))
    return (True, 0, 0) if math.isnan(score) or not support > 0 else (False, score, -support)


def _number(cell: object) -> float:
    return float(cell) if isinstance(cell, int | float) else math.nan
