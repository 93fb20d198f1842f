"""Numbers and names, as the pages show them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence


def figure(value: object) -> str:
    """Format a number or a table's cell for reading.

    Example:
        >>> figure(0.123456), figure(12000), figure(3e-7), figure(None), figure(math.nan)
        ('0.1235', '12,000', '3e-07', '', 'NaN')
    """
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int) or 1e3 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def numbers(values: Iterable[float]) -> list[float | None]:
    """Return values as JSON can hold them, with no more digits than a chart shows."""
    return [float(f"{value:.5g}") if abs(value) < 1e300 else None for value in values]


def as_float(cell: object) -> float:
    """Return a table's cell as a number, which is NaN if it holds none."""
    return float(cell) if isinstance(cell, int | float) else math.nan


def shortened(text: str, most: int) -> str:
    """Return at most ``most`` characters, ending in an ellipsis if some were cut."""
    return text if len(text) <= most else text[: most - 1] + "…"


def distinct_labels(names: Sequence[str], most: int) -> list[str]:
    """Cut the middle out of long names, and number any that would then look alike.

    Example:
        >>> distinct_labels(["card_payment_fee", "card_transfer_fee", "card_arrival"], 9)
        ['card…_fee (1)', 'card…_fee (2)', 'card…ival']
    """
    half = most // 2
    cut = [name if len(name) <= most else f"{name[:half]}…{name[-half:]}" for name in names]
    uses = Counter(cut)
    return [f"{label} ({i + 1})" if uses[label] > 1 else label for i, label in enumerate(cut)]
