"""From samples to what is logged: histograms on either scale, and statistics beside them."""

from collections.abc import Collection, Mapping
from typing import Literal

from torch import Tensor

from lightning_ext.stats._histogram import Histogram
from lightning_ext.stats._measure import Gather, alone, measure
from lightning_ext.stats._sample import Sample

Scale = Literal["linear", "log"]
SCALES = ("linear", "log")


def describe(
    samples: Mapping[str, Sample],
    bins: int,
    scale: Scale,
    *,
    divisor: float = 1.0,
    gather: Gather = alone,
) -> tuple[dict[str, Histogram], dict[str, Histogram]]:
    """Return the histograms to show, and those of the values themselves, for their statistics.

    The log scale bins ``log10(abs(x))``, which leaves zeros out. Backends draw equal bins, so
    unequal edges would not do. Every value is first divided by ``divisor``.
    """

    def divided(values: Tensor) -> Tensor:
        return values / divisor

    def magnitudes(values: Tensor) -> Tensor:
        return divided(values).abs_().log10_()

    plain = measure(samples, bins, transform=None if divisor == 1 else divided, gather=gather)
    if scale == "linear":
        return plain, plain
    return measure(samples, bins, transform=magnitudes, gather=gather), plain


def statistics_of(name: str, found: Histogram, wanted: Collection[str] = ()) -> dict[str, float]:
    """Return ``<name>/<statistic>`` for those wanted, and for NaNs and infinities if there are any.

    A histogram has no place for non-finite values, so without their counts it would hide them.
    """
    alarms = [count for count in ("nan_count", "inf_count") if getattr(found, count)]
    return {f"{name}/{statistic}": getattr(found, statistic) for statistic in (*wanted, *alarms)}
