"""Which rows are held out for validation."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext.data._examples import Examples
from lightning_ext.data._messages import inform, warn

DEFAULT_VAL_FRACTION = 0.1


def choose_split(
    examples: Examples, fraction: float, seed: int, stored: dict[str, Any] | None
) -> dict[str, Any]:
    """Prefer a restored model's split, so that it is not validated on what it learned."""
    asked, rows = (float(fraction), seed), examples.fingerprint()
    if stored is None or stored["rows"] != rows:
        if stored is not None:
            warn(
                f"{examples.source} is not as it was when the checkpoint was trained, so the "
                "validation rows differ, and may include some that the model was trained on."
            )
        return {"fraction": asked[0], "seed": asked[1], "rows": rows}
    if asked not in ((stored["fraction"], stored["seed"]), (DEFAULT_VAL_FRACTION, 0)):
        warn(
            f"val_fraction={asked[0]} and split_seed={asked[1]} are ignored: the checkpoint "
            f"was trained with {stored['fraction']} and {stored['seed']}, and keeps its split."
        )
    return stored


def hold_out(
    examples: Examples, strata: Sequence[Hashable], split: dict[str, Any]
) -> tuple[Examples, Examples]:
    """Return the training and the validation rows, by a result of `choose_split`."""
    chosen = held_out(strata, split["fraction"], split["seed"] % 2**32)
    if chosen.any():
        inform(f"Holding out {chosen.sum():,} of {len(chosen):,} rows for validation.")
    elif split["fraction"]:
        warn(f"{examples.source} has too few rows to hold any out, so nothing is validated.")
    train, val = (examples.select(np.flatnonzero(m).tolist()) for m in (~chosen, chosen))
    return train, val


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
