"""One class for each position."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ext._core import InputError, derived, logged_keys as keys
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._batches import Parts
from lightning_ext.modules._evaluation import Evaluation
from lightning_ext.modules._metrics import MetricSet, Warn
from lightning_ext.modules._tasks._base import Table, Task
from lightning_ext.modules._tasks._entity_scores import EntityEvaluation
from lightning_ext.modules._tasks._multiclass import Multiclass, within, without_ignored
from lightning_ext.modules._tasks._tag_decoding import Array, TagDecoder
from lightning_ext.text import EncodedTexts, Passage, encode_passages, parse_tags

_COLUMNS = ("text", "label", "probability", "sentence")


class Tagged(NamedTuple):
    """What a model makes of a sentence's words, less those that have no token.

    Attributes:
        words: Their indices in the sentence.
        classes: Each one's answer.
        probabilities: ``[words, classes]``.
    """

    words: list[int]
    classes: list[int]
    probabilities: Array


@dataclass(frozen=True)
class Tagging(Multiclass):
    """Targets are class indices ``[batch, time]``. The padding is always masked.

    Attributes:
        scheme: The one that the training rows follow, if that is known. Answers keep to it.
    """

    name = "tagging"
    scheme: str | None = None

    @cached_property
    def decoder(self) -> TagDecoder | None:
        """What makes entities of probabilities, if the labels are tags of entities."""
        tags = parse_tags(self.labels)
        return TagDecoder(tags, self.scheme) if tags else None

    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        if parse_tags(self.labels):
            return keys.key(keys.VAL, keys.ENTITY_F1), "max"
        return super().monitor()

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

    def evaluation(
        self, loss: MaskedLossBase, metrics: Mapping[str, Metric], device: torch.device, warn: Warn
    ) -> Evaluation:
        if self.decoder is None:
            return super().evaluation(loss, metrics, device, warn)
        return EntityEvaluation(self, loss, MetricSet(metrics, device, warn), self.decoder)

    def decode(self, output: Tensor, *, with_inputs: bool) -> list[Any]:
        if not with_inputs:  # without the words, nothing says which positions are real
            return Task.decode(self, output, with_inputs=False)
        return list(output.float().detach().cpu().numpy())

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        if inputs is None:
            return Task.prediction_table(self, decoded, inputs)
        rows = []
        for number, tagged in enumerate(self.tag(decoded, *self.encode(inputs))):
            answers = {
                word: (self.labels[index], round(float(probabilities[index]), 6))
                for word, index, probabilities in zip(*tagged, strict=True)
            }
            words = enumerate(inputs[number])
            rows += [(word, *answers.get(at, ("", 0.0)), number) for at, word in words]
        return _COLUMNS, rows

    def encode(self, sentences: Sequence[Sequence[str]]) -> tuple[list[Passage], EncodedTexts]:
        """Return the rows in which the model reads sentences, as the DataModule makes them."""
        assert self.tokenizer is not None
        return encode_passages(self.tokenizer, sentences, overlap=self.scheme is not None)

    def tag(
        self, decoded: Sequence[Array], rows: Sequence[Passage], tokens: EncodedTexts
    ) -> Iterator[Tagged]:
        """Yield each sentence's answers, from what `decode` gave for the rows from `encode`."""
        sentences: dict[int, tuple[list[int], list[Array]]] = {}
        for row, first_tokens, values in zip(rows, tokens.word_positions(), decoded, strict=False):
            own = {row.seen[i]: at for i, at in first_tokens.items() if row.seen[i] in row.tagged}
            words, parts = sentences.setdefault(row.sentence, ([], []))
            words += own
            parts.append(values[list(own.values())])
        for words, parts in sentences.values():
            logits = torch.from_numpy(np.concatenate(parts))
            # Tags do not depend on the temperature, which validation sets after it has decoded.
            plain = logits.softmax(1).numpy()
            classes = self.decoder.classes(plain) if self.decoder else plain.argmax(1).tolist()
            yield Tagged(words, classes, self.probabilities(logits).numpy())
