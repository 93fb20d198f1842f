"""Validation rows from among the training rows: the same ones for as long as a model lives."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import inform, warn
from lightning_ext.data._sampling import held_out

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
