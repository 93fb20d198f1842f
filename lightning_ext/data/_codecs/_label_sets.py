"""Any number of labels for each example."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_ext._core import InputError
from lightning_ext.data._batches import SparseTargets
from lightning_ext.data._codecs._base import Codec
from lightning_ext.data._codecs._classes import class_indices, in_order
from lightning_ext.data._codecs._columns import column_indices
from lightning_ext.data._examples import Examples
from lightning_ext.text import DataSpec, EncodedTexts


class LabelSetCodec(Codec):
    """Gives float32 ``[rows, labels]``: 1 where a label applies, and NaN where that is unknown."""

    task = "multilabel"

    def is_described(self, spec: DataSpec) -> bool:
        return spec.labels is not None

    def describe(self, known: DataSpec, train: Examples) -> DataSpec:
        if not any(row.present for row in train.labels):
            raise InputError(
                f"{train.source} has no row to which a label applies. Add some, or check that the "
                "labels come from the right columns."
            )
        return replace(known, labels=train.column_names(self.task) or in_order(train))

    def check(self, examples: Examples, spec: DataSpec) -> None:
        self._indices(examples, spec.labels or ())

    def strata(self, examples: Examples) -> Sequence[Hashable]:
        """Class a row by its rarest label, so that rare labels are shared out too."""
        counts = Counter(chain.from_iterable(row.present for row in examples.labels))
        return [min(row.present, key=counts.__getitem__, default="") for row in examples.labels]

    def encode(
        self, examples: Examples, spec: DataSpec, tokens: EncodedTexts | None
    ) -> SparseTargets:
        labels, rows = spec.labels or (), examples.labels
        indices = self._indices(examples, labels)
        blank = np.full(len(labels), np.nan if examples.columns else 0, np.float32)
        blank[list(indices.values())] = 0
        names = chain.from_iterable(chain.from_iterable(rows))
        sizes = np.fromiter(map(len, chain.from_iterable(rows)), np.int64)
        return SparseTargets(
            blank,
            np.fromiter(map(indices.__getitem__, names), np.int32),
            np.repeat(np.tile(np.array([1, np.nan], np.float16), len(rows)), sizes),
            np.concatenate([[0], np.cumsum(sizes)[1::2]]),
        )

    def _indices(self, examples: Examples, labels: tuple[str, ...]) -> dict[str, int]:
        if not examples.columns:
            return class_indices(examples, labels)
        indices = column_indices(examples, labels, self.task)
        return dict(zip(examples.column_names(self.task), indices, strict=True))
