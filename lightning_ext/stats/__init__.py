"""Exact histograms and statistics of tensors, computed where the tensors are."""

from lightning_ext.stats._average import (
    Averages as Averages,
    Number as Number,
    total_and_count as total_and_count,
)
from lightning_ext.stats._histogram import (
    STATISTICS as STATISTICS,
    Histogram,
    Statistic as Statistic,
    check_statistics as check_statistics,
)
from lightning_ext.stats._measure import (
    SCALES as SCALES,
    Gather as Gather,
    Scale as Scale,
    alone as alone,
    describe as describe,
    histogram,
    histograms,
    measure as measure,
    statistics_of as statistics_of,
    thinned as thinned,
)
from lightning_ext.stats._sample import (
    Pool as Pool,
    Sample as Sample,
    is_sharded as is_sharded,
    own_part as own_part,
    with_host_fallback as with_host_fallback,
)

__all__ = ["Histogram", "histogram", "histograms"]
