"""One class for each position."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_ext._core import InputError, KnowsPadding, align_mask
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._tasks._base import Table, Task
from lightning_ext.modules._tasks._multiclass import PREDICTION_COLUMNS, Multiclass


class Tagging(Multiclass):
    """Targets are class indices ``[batch, time]``. The padding never counts."""

    def targets(
        self, batch: Any, model: KnowsPadding, loss: MaskedLossBase
    ) -> tuple[Tensor, Tensor | None]:
        target, mask = Task.targets(self, batch, model, loss)
        real = model.padding_mask(batch)
        if real is None:
            return target, mask
        if target.shape[:2] != real.shape:
            raise InputError(
                f"targets has shape {tuple(target.shape)}, but must have a label for each position "
                f"of inputs, so the shape {tuple(real.shape)}."
            )
        return target, real if mask is None else real & align_mask(mask, real.shape, to="targets")

    def decode(self, output: Tensor, inputs: Sequence[Any] | None) -> list[Any]:
        if inputs is None:  # without the words, nothing says which positions are real
            return Task.decode(self, output, inputs)
        return super().decode(output, inputs)

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        if inputs is None:
            return Task.prediction_table(self, decoded, inputs)
        return PREDICTION_COLUMNS, [
            (word, label or "", round(probability, 6))
            for words in self.tag_words(decoded, inputs)
            for word, label, probability in words
        ]

    def tag_words(
        self, decoded: list[Any], sentences: Sequence[Sequence[str]]
    ) -> Iterator[list[tuple[str, str | None, float]]]:
        """Yield each sentence's words with their first token's label, if any, and probability."""
        assert self.tokenizer is not None
        starts = self.tokenizer.encode_words(sentences).word_positions()
        for words, first, (classes, probabilities) in zip(sentences, starts, decoded, strict=False):
            yield [
                (word, None, 0.0)
                if (at := first.get(index)) is None
                else (word, self.labels[classes[at]], probabilities[at])
                for index, word in enumerate(words)
            ]
