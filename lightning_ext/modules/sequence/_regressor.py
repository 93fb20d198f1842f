"""One number, or several, for a whole sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.errors import InputError
from lightning_ext.encoders import Lengths, Pooling
from lightning_ext.losses import MaskedHuberLoss, MaskedLossBase, at_least_float32
from lightning_ext.modules.sequence._architecture import Blueprint
from lightning_ext.modules.sequence._model import READERS
from lightning_ext.modules.sequence._pooled import PooledModel, Text
from lightning_ext.modules.tasks._regression import Regression
from lightning_ext.text import DataSpec


class SequenceRegressor(PooledModel):
    """Predicts one or more numbers for a text, a pair of texts or a feature sequence.

    It has the layers of `SequenceClassifier`. Targets are ``[batch, columns]``, with NaN where
    missing. Targets, outputs and metrics are in the data's own units. The loss is computed on
    standardized values, so that all columns weigh the same. `estimate` takes raw text.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`.
        columns: The targets' names. By default, from the DataModule.
        target_mean: Each column's mean. By default from the DataModule, or else 0.
        target_std: Each column's standard deviation. By default from the DataModule, or else 1.
        loss: A masked loss. By default, `MaskedHuberLoss`.
        pooling: As in `SequenceClassifier`. By default, the encoder's choice.
        ngrams: Average the outputs with those of a linear model, as `SequenceClassifier` does.
        dropout: Dropout before the head.
        **kwargs: ``vocab_size``, ``input_size``, ``metrics``, the optimizer and the other
            arguments of `Classifier` that are not about classes.

    Example:
        >>> import torch
        >>> model = SequenceRegressor(columns=["price", "days"], input_size=3)
        >>> model(torch.randn(5, 9, 3), torch.tensor([9, 4, 7, 1, 9])).shape
        torch.Size([5, 2])
    """

    _task: Regression = Regression()
    _size_argument = "columns"

    def __init__(
        self,
        encoder: nn.Module | None = None,
        *,
        columns: Sequence[str] | None = None,
        target_mean: Sequence[float] | None = None,
        target_std: Sequence[float] | None = None,
        loss: MaskedLossBase | None = None,
        pooling: Pooling | None = None,
        ngrams: bool | None = None,
        dropout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        if isinstance(columns, str):
            raise InputError(f"columns is one string, but must be a list: pass [{columns!r}].")
        self._choose_parts(encoder, pooling, ngrams)
        outputs = DataSpec(
            None if columns is None else tuple(map(str, columns)),
            target_mean=None if target_mean is None else tuple(map(float, target_mean)),
            target_std=None if target_std is None else tuple(map(float, target_std)),
        )
        super().__init__(
            encoder, loss or MaskedHuberLoss(), None, outputs, dropout=dropout, **kwargs
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The targets' names, in the order of the outputs."""
        return self._task.labels

    def forward(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """Return estimates, ``[batch, columns]``. The arguments are `encode`'s."""
        return self.scale.to_units(super().forward(inputs, lengths))

    def objective_terms(self, output: Any, target: Any, mask: Any) -> Any:
        """Return the loss of standardized outputs and targets."""
        return self.loss.terms(self.scale.to_standard(output), self.scale.to_standard(target), mask)

    def estimate(self, texts: Iterable[Text], batch_size: int = 64) -> list[dict[str, float]]:
        """Return the numbers for each text, or for each pair ``(first, second)``, by column."""
        rows = self._outputs_for(texts, batch_size)
        return [dict(zip(self.columns, row.tolist(), strict=True)) for row in rows]

    def _adopt(self, blueprint: Blueprint, *, weights_follow: bool = False) -> None:
        super()._adopt(blueprint, weights_follow=weights_follow)
        spec, size = blueprint.spec, len(blueprint.labels)
        mean, std = spec.target_mean or (0.0,) * size, spec.target_std or (1.0,) * size
        if size and not size == len(mean) == len(std):
            raise InputError(
                f"target_mean and target_std hold {len(mean)} and {len(std)} numbers, but there "
                f"are {size} columns: {', '.join(blueprint.labels[:20])}."
            )
        spreads = tuple(value or 1.0 for value in std)  # a constant column is only centred
        self._task = replace(self._task, spreads=spreads)
        self.scale = _TargetScale(mean, spreads).to(self.device)

    def _may_read_batches_otherwise(self) -> bool:
        return overrides(self, SequenceRegressor, *READERS)


class _TargetScale(nn.Module):
    """Keeps float32 under half precision, whose three digits would not even hold a year."""

    values: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        # The checkpoint has them beside the columns' names.
        self.register_buffer("values", torch.tensor([mean, std]).float(), persistent=False)

    def _apply(self, fn: Any, recurse: bool = True) -> "_TargetScale":
        self.values = self.values.to(fn(self.values).device)
        return self

    def to_units(self, standard: Tensor) -> Tensor:
        return standard.to(at_least_float32(standard.dtype)) * self.values[1] + self.values[0]

    def to_standard(self, values: Tensor) -> Tensor:
        return (values.to(at_least_float32(values.dtype)) - self.values[0]) / self.values[1]
