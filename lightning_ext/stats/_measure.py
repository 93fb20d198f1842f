"""Histograms in two passes: find each sample's range, then count between shared edges."""

import math
from collections.abc import Callable, Collection, Mapping
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._utils.devices import read_numbers
from lightning_ext._utils.errors import InputError, check_count
from lightning_ext.stats import _device, _host, _sample
from lightning_ext.stats._histogram import Counts, Floats, Histogram, equal_edges
from lightning_ext.stats._sample import Sample, Transform, with_host_fallback

Gather = Callable[[Any], list[Any]]
"""Takes this rank's picklable value, and returns every rank's."""

Scale = Literal["linear", "log"]
SCALES = ("linear", "log")


def alone(value: Any) -> list[Any]:
    """The ``Gather`` of a single process."""
    return [value]


def histogram(tensor: Tensor, bins: int = 64, *, mask: Tensor | None = None) -> Histogram:
    """Count a tensor's finite values, exactly, in equal bins from its minimum to its maximum.

    The result is ``numpy.histogram``'s on the same values in float64. The work is done on the
    tensor's device. A sparse tensor counts as its dense form, and a complex one by magnitude.

    Args:
        tensor: Any shape, dtype and layout.
        bins: The number of bins.
        mask: True for the values to keep, aligned with the leading dimensions.

    Example:
        >>> found = histogram(torch.tensor([0.0, 1.0, 4.0, torch.nan]), bins=2)
        >>> found.edges.tolist(), found.counts.tolist(), found.nan_count
        ([0.0, 2.0, 4.0], [2, 1], 1)
    """
    return measure({"": Sample().add(_checked(tensor, "tensor"), mask)}, bins)[""]


def histograms(tensors: Mapping[str, Tensor], bins: int = 64) -> dict[str, Histogram]:
    """Return the ``histogram`` of each tensor, much faster than a loop when many are small.

    Example:
        >>> layer = torch.nn.Linear(3, 2)
        >>> {name: h.count for name, h in histograms(dict(layer.named_parameters())).items()}
        {'weight': 6, 'bias': 2}
    """
    samples = {name: Sample().add(_checked(t, f"tensors[{name!r}]")) for name, t in tensors.items()}
    return measure(samples, bins)


def _checked(tensor: object, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(
            f"{name} is a {type(tensor).__name__}, but must be a tensor. Convert it with "
            "torch.as_tensor."
        )
    return tensor


@torch.no_grad()
def measure(
    samples: Mapping[str, Sample],
    bins: int,
    *,
    transform: Transform | None = None,
    gather: Gather = alone,
) -> dict[str, Histogram]:
    """Return a histogram for each name, over the samples of that name on all ranks.

    Args:
        samples: This rank's values. Ranks need not have the same names.
        bins: The number of bins.
        transform: An elementwise function, applied piece by piece so that nothing large is copied.
        gather: Called twice, whatever the samples are.
    """
    bins = check_count("bins", bins)
    on_host: list[tuple[str, Tensor]] = []
    on_device: list[tuple[str, Tensor]] = []
    for name, sample in samples.items():
        for part in sample.parts:
            (on_host if _sample.on_host(part) else on_device).append((name, part))
    host_parts, device_parts = [p for _, p in on_host], [p for _, p in on_device]
    owners = [name for name, _ in on_host + on_device]
    zero = 0.0 if transform is None else float(transform(torch.zeros((), device="cpu")))
    sparse = [name for name, sample in samples.items() if sample.zeros and zero == 0]

    device_ends, finite = with_host_fallback(
        lambda: _device.ranges(device_parts, transform),
        lambda: (_host.ranges(device_parts, transform), np.zeros(len(device_parts), np.bool_)),
    )
    ends = [_host.ranges(host_parts, transform), device_ends, np.zeros((len(sparse), 2))]
    row_of, low, high = _join_ranges(gather((list(samples), owners + sparse, np.vstack(ends))))
    edges = equal_edges(low, high, bins)
    peaks = np.maximum(high, -low).clip(min=0)

    rows = np.array([row_of[name] for name in owners], np.intp)
    host_rows, device_rows = rows[: len(on_host)], rows[len(on_host) :]
    device_edges, device_peaks = edges[device_rows], peaks[device_rows]
    tallies = (
        _host.tally(host_parts, edges[host_rows], transform),
        with_host_fallback(
            lambda: _device.tally(device_parts, device_edges, device_peaks, finite, transform),
            lambda: _host.tally(device_parts, device_edges, transform),
        ),
    )
    counts, sums = (_add_rows(rows, np.vstack(t), len(row_of)) for t in zip(*tallies, strict=True))
    for name in sparse:
        row = row_of[name]
        zero_bin = int(np.searchsorted(edges[row, 1:-1], 0.0, side="right"))
        counts[row, [zero_bin, -1]] += samples[name].zeros
    hidden = [(row_of[name], n) for name, sample in samples.items() for n in sample.hidden]
    for (row, _), n in zip(hidden, read_numbers([n for _, n in hidden]), strict=True):
        counts[row, bins] -= int(n)

    counts, sums = (np.sum(ranks, 0) for ranks in zip(*gather((counts, sums)), strict=True))
    return dict(zip(row_of, _assemble(edges, counts, sums, low, high), strict=True))


def _add_rows(rows: NDArray[np.intp], values: NDArray[Any], height: int) -> NDArray[Any]:
    """Add each row of ``values`` into the row that ``rows`` names. NumPy's own way is slow."""
    totals = np.zeros((height, values.shape[1]), values.dtype)
    torch.from_numpy(totals).index_add_(0, torch.from_numpy(rows), torch.from_numpy(values))
    return totals


def _join_ranges(
    ranks: list[tuple[list[str], list[str], Floats]],
) -> tuple[dict[str, int], Floats, Floats]:
    """Give each name a row, the same on all ranks, and join the ranges of all its parts."""
    names = dict.fromkeys(name for listed, _, _ in ranks for name in listed)
    row_of = {name: row for row, name in enumerate(names)}
    low, high = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    for _, owners, ends in ranks:
        rows = np.array([row_of[name] for name in owners], np.intp)
        np.minimum.at(low, rows, ends[:, 0])
        np.maximum.at(high, rows, ends[:, 1])
    return row_of, low, high


def _assemble(
    edges: Floats, counts: Counts, sums: Floats, low: Floats, high: Floats
) -> list[Histogram]:
    extremes = np.where((low <= high)[:, None], np.column_stack([low, high]), np.nan)
    numbers = zip(counts[:, -3:].tolist(), np.hstack([extremes, sums]).tolist(), strict=True)
    return [
        Histogram(row_edges, row_counts, *specials, *statistics)
        for row_edges, row_counts, (specials, statistics) in zip(
            edges, counts[:, :-3], numbers, strict=True
        )
    ]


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
