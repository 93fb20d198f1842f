"""The DataModule for sequences of float features, with a class, labels or numbers each."""

from dataclasses import replace

import numpy as np

from lightning_ext._core import InputError
from lightning_ext.data._base import SequenceData, Split
from lightning_ext.data._codecs import Encoded
from lightning_ext.data._examples import Examples
from lightning_ext.data._feature_arrays import read_feature_sequences
from lightning_ext.data._formats._sources import Source
from lightning_ext.data._guessing._doubts import report_signs
from lightning_ext.data._guessing._other_tasks import label_signs
from lightning_ext.data._holding_out import DEFAULT_VAL_FRACTION
from lightning_ext.data._tasks import RowTask
from lightning_ext.text import DataSpec


class FeatureSequenceData(SequenceData):
    """A DataModule for labeled ``[time, features]`` arrays of unequal length.

    Batches are ``((features, lengths), targets)``, with float32 ``[batch, time, features]``
    padded with 0. They are not scaled here: the model is told each feature's mean and standard
    deviation over the training rows, and keeps them in its checkpoint. The targets follow the
    model's task, as ``TextClassificationData``'s do.

    Args:
        train: ``(arrays, labels)``, a list of ``(array, label)`` pairs, or the path of an ``.npz``,
            JSON Lines or ``.ts`` file.
        val: In the same forms. Without it, part of the training sequences is held out.
        test: In the same forms.
        predict: A list of arrays, or a path.
        batch_size: Sequences in a batch, per device.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. By default the model's. With
            a model that has none, it is multi-label if the labels are a matrix or lists.
        val_fraction: The share of each class to hold out when there is no ``val``.
        split_seed: The seed of that split.
        group_by_length: Whether to batch training sequences of similar length, to save padding.
        num_workers: ``DataLoader`` worker processes.

    Example:
        >>> arrays = [np.ones((5, 3)), np.zeros((2, 3))]
        >>> data = FeatureSequenceData((arrays, ["walk", "rest"]), val_fraction=0)
        >>> (features, lengths), targets = next(iter(data.train_dataloader()))
        >>> features.shape
        torch.Size([2, 5, 3])
    """

    _source_suffix = ""

    def __init__(
        self,
        train: Source | None = None,
        val: Source | None = None,
        test: Source | None = None,
        predict: Source | None = None,
        batch_size: int = 32,
        *,
        task: RowTask | None = None,
        val_fraction: float = DEFAULT_VAL_FRACTION,
        split_seed: int = 0,
        group_by_length: bool = True,
        num_workers: int = 0,
    ) -> None:
        super().__init__(
            (train, val, test, predict),
            batch_size=batch_size,
            val_fraction=val_fraction,
            split_seed=split_seed,
            group_by_length=group_by_length,
            num_workers=num_workers,
            task=task,
        )

    def _read(self, source: Source, name: str, split: Split) -> Examples:
        task = None if split == "predict" else self._codec.task
        examples = read_feature_sequences(source, name, task)
        if split == "train" and task == "multiclass" and not self._asked[0]:
            report_signs(examples, label_signs(examples.classes))
        return examples

    def _describes_inputs(self, spec: DataSpec) -> bool:
        return spec.feature_mean is not None and spec.feature_std is not None

    def _describe_inputs(self, known: DataSpec, train: Examples) -> DataSpec:
        steps = max(sum(map(len, train.inputs)), 1)
        mean = np.sum([array.sum(0, np.float64) for array in train.inputs], 0) / steps
        squares = np.sum([np.square(array - mean).sum(0) for array in train.inputs], 0)
        std = np.sqrt(squares / steps)
        # A constant feature is left unscaled, since dividing by its spread would give NaN.
        std[std <= np.abs(mean) * 1e-12] = 1
        return replace(known, feature_mean=tuple(mean.tolist()), feature_std=tuple(std.tolist()))

    def _encode(self, examples: Examples, spec: DataSpec) -> Encoded:
        values = np.concatenate(examples.inputs)
        if spec.feature_mean is not None and values.shape[1] != len(spec.feature_mean):
            raise InputError(
                f"{examples.source} has {values.shape[1]} features at each step, but training had "
                f"{len(spec.feature_mean)}. Give the same features, as [time, features]."
            )
        offsets = np.cumsum([0, *map(len, examples.inputs)])
        return self._codec.with_targets(values, offsets, examples, spec)
