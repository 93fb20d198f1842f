"""The validation split."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray


def held_out(strata: Sequence[Hashable], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Choose ``fraction`` of the rows, each class in proportion, leaving every class a row.

    Example:
        >>> held_out(["a"] * 8 + ["b"] * 4 + ["c"], 0.25, seed=0).nonzero()[0].size
        3
    """
    codes: dict[Hashable, int] = {}
    classes = np.fromiter((codes.setdefault(s, len(codes)) for s in strata), np.int64, len(strata))
    sizes = np.bincount(classes)
    # RandomState's numbers are fixed for good, so a checkpoint's split survives a NumPy upgrade.
    random = np.random.RandomState(seed)

    shares = sizes * fraction
    quotas = np.minimum(shares.astype(np.int64), sizes - 1)
    wanted = max(round(len(strata) * fraction), int(fraction > 0))
    by_remainder = np.lexsort((random.random_sample(len(sizes)), quotas - shares))
    with_room = by_remainder[(quotas < sizes - 1)[by_remainder]]
    quotas[with_room[: max(wanted - quotas.sum(), 0)]] += 1

    order = np.lexsort((random.random_sample(len(strata)), classes))
    place_in_class = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = np.zeros(len(strata), dtype=np.bool_)
    chosen[order] = place_in_class < np.repeat(quotas, sizes)
    return chosen
