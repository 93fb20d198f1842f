"""One or several numbers for each example."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import InputError
from lightning_ext.data._codecs._base import Codec
from lightning_ext.data._codecs._columns import column_indices
from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import listed, shown
from lightning_ext.text import DataSpec, EncodedTexts

_MOST_BANDS, _ROWS_IN_A_BAND = 10, 20


class NumberCodec(Codec):
    """Gives float32 ``[rows, columns]`` in the source's own units, with NaN where missing."""

    task = "regression"

    def is_described(self, spec: DataSpec) -> bool:
        return spec.labels is not None and spec.target_mean is not None

    def describe(self, known: DataSpec, train: Examples) -> DataSpec:
        labels = known.labels or train.column_names(self.task)
        values = self._matrix(train, labels)
        if empty := [shown(labels[index]) for index in np.flatnonzero(np.isnan(values).all(0))]:
            raise InputError(
                f"{train.source} has no number for {listed(empty)}. Add some, or set label_column "
                "to other columns."
            )
        mean, std = np.nanmean(values, 0), np.nanstd(values, 0)
        std[std <= np.abs(mean) * 1e-12] = 1  # a constant is left unscaled
        return replace(
            known, labels=labels, target_mean=tuple(mean.tolist()), target_std=tuple(std.tolist())
        )

    def check(self, examples: Examples, spec: DataSpec) -> None:
        column_indices(examples, spec.labels or (), self.task)

    def strata(self, examples: Examples) -> Sequence[Hashable]:
        """Class a row by its most often missing column, and by how high its number there is."""
        values = np.array(examples.labels)
        strata = np.zeros(len(values), np.int64)
        for column in np.argsort(np.isnan(values).sum(0), kind="stable"):
            rows = np.flatnonzero(~np.isnan(values[:, column]))
            rows = rows[np.argsort(values[rows, column], kind="stable")]
            bands = min(max(len(rows) // _ROWS_IN_A_BAND, 1), _MOST_BANDS)
            strata[rows] = 1 + column * _MOST_BANDS + np.arange(len(rows)) * bands // len(rows)
        groups: list[int] = strata.tolist()
        return groups

    def encode(
        self, examples: Examples, spec: DataSpec, tokens: EncodedTexts | None
    ) -> NDArray[np.float32]:
        return self._matrix(examples, spec.labels or ()).astype(np.float32)

    def _matrix(self, examples: Examples, labels: tuple[str, ...]) -> NDArray[np.float64]:
        values = np.full((len(examples.labels), len(labels)), np.nan)
        values[:, column_indices(examples, labels, self.task)] = examples.labels
        return values
