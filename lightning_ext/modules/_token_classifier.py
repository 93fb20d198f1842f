"""A label for each position."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from lightning_ext._core import InputError, align_mask
from lightning_ext.encoders import clear_padding
from lightning_ext.modules._classifier import Classifier
from lightning_ext.modules._inference import logits_by_row


class TokenClassifier(Classifier):
    """Embedding, encoder and a linear head on each position, with the arguments of `Classifier`.

    Batches are ``((inputs, lengths), targets)``, with targets of shape ``[batch, time]``. The loss
    and the metrics leave out the padding, whatever its targets are, and targets of -100.
    """

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Return logits, ``[batch, time, num_classes]``. The arguments are `encode`'s."""
        features = clear_padding(self.encode(inputs, lengths), lengths)
        logits: Tensor = self._check_built()(self.dropout(features))
        return logits[:, : inputs.shape[1]]

    def tag(
        self, sentences: Iterable[Sequence[str]], batch_size: int = 64
    ) -> list[list[str | None]]:
        """Return a label for each word, or ``None`` for one that is past ``max_length`` or blank.

        Args:
            sentences: Each a list of words.
            batch_size: Sentences to run at once.
        """
        listed = list(sentences)
        if any(isinstance(words, str) for words in listed):
            raise InputError("sentences holds a string, but each must be a list of words.")
        encoded = self._tokenizer().encode_words(listed)
        rows = logits_by_row(self, encoded, batch_size)
        labels, tags = self.labels, []
        for words, starts, logits in zip(listed, encoded.word_positions(), rows, strict=True):
            best = logits.argmax(1).tolist()
            tags.append(
                [labels[best[starts[i]]] if i in starts else None for i in range(len(words))]
            )
        return tags

    def _targets(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        target, mask = super()._targets(batch)
        real = self.padding_mask(batch)
        if real is None:
            return target, mask
        if target.shape[:2] != real.shape:
            raise InputError(
                f"targets has shape {tuple(target.shape)}, but must have a label for each position "
                f"of inputs, so the shape {tuple(real.shape)}."
            )
        return target, real if mask is None else real & align_mask(mask, real.shape, to="targets")
