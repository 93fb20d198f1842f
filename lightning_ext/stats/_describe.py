"""From samples to what is logged: histograms on either scale, and statistics beside them."""

import math
from collections.abc import Collection, Mapping
from itertools import count
from typing import Literal

import torch
from torch import Tensor

from lightning_ext._core import read_numbers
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


def thinned(samples: Mapping[str, Sample], limit: int) -> dict[str, Sample]:
    """Return the samples with at most ``limit`` values of each, from the same places every time.

    A sparse one stays whole, and so does one with a NaN or an infinity, which would be missed.
    """
    huge = {
        name: part
        for name, sample in samples.items()
        for part in sample.parts
        if len(sample.parts) == 1 and not sample.zeros
        if part.numel() > limit and part.is_floating_point()
    }
    result = dict(samples)
    ends = iter(read_numbers([end for part in huge.values() for end in part.aminmax()]))
    for (name, part), low, high in zip(huge.items(), ends, ends, strict=True):
        if math.isfinite(high - low):
            size = part.numel()
            # A stride that shares no factor with the shape does not keep to a few columns.
            stride = next(n for n in count(math.ceil(size / limit)) if math.gcd(n, size) == 1)
            result[name] = Sample([part.take(torch.arange(0, size, stride, device=part.device))])
    return result


def statistics_of(name: str, found: Histogram, wanted: Collection[str] = ()) -> dict[str, float]:
    """Return ``<name>/<statistic>`` for those wanted, and for NaNs and infinities if there are any.

    A histogram has no place for non-finite values, so without their counts it would hide them.
    """
    alarms = [kind for kind in ("nan_count", "inf_count") if getattr(found, kind)]
    return {f"{name}/{statistic}": getattr(found, statistic) for statistic in (*wanted, *alarms)}
