"""One class for each position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_ext._core import InputError, derived
from lightning_ext.modules._batches import Parts
from lightning_ext.modules._tasks._base import Table, Task
from lightning_ext.modules._tasks._multiclass import (
    PREDICTION_COLUMNS,
    Multiclass,
    within,
    without_ignored,
)
from lightning_ext.text import EncodedTexts


class Tagging(Multiclass):
    """Targets are class indices ``[batch, time]``. The padding never counts."""

    name = "tagging"

    def prepare(self, parts: Parts, loss: Any, padding: Callable[[], Tensor | None]) -> Parts:
        inputs, target, mask = parts
        if (real := padding()) is None:
            return without_ignored(parts, loss)
        if target.shape[:2] != real.shape:
            raise InputError(
                f"targets has shape {tuple(target.shape)}, but must have a label for each position "
                f"of inputs, so the shape {tuple(real.shape)}."
            )
        return without_ignored(Parts(inputs, target, derived(within, real, mask)), loss)

    def decode(self, output: Tensor, inputs: Sequence[Any] | None) -> list[Any]:
        if inputs is None:  # without the words, nothing says which positions are real
            return Task.decode(self, output, inputs)
        return super().decode(output, inputs)

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        if inputs is None:
            return Task.prediction_table(self, decoded, inputs)
        assert self.tokenizer is not None
        tokens = self.tokenizer.encode_words(inputs)
        return PREDICTION_COLUMNS, [
            (word, label or "", round(probability, 6))
            for words in self.tag_words(decoded, inputs, tokens)
            for word, label, probability in words
        ]

    def tag_words(
        self, decoded: list[Any], sentences: Sequence[Sequence[str]], tokens: EncodedTexts
    ) -> Iterator[list[tuple[str, str | None, float]]]:
        """Yield each sentence's words with their first token's label, if any, and probability."""
        starts = tokens.word_positions()
        for words, first, (classes, probabilities) in zip(sentences, starts, decoded, strict=False):
            yield [
                (word, None, 0.0)
                if (at := first.get(index)) is None
                else (word, self.labels[classes[at]], probabilities[at])
                for index, word in enumerate(words)
            ]
