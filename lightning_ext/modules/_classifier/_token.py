"""A label for each position."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from lightning_ext._core import InputError, overrides
from lightning_ext.encoders import Lengths, as_lengths, clear_padding
from lightning_ext.modules._classifier._base import READERS, Classifier
from lightning_ext.modules._classifier._inference import logits_by_row
from lightning_ext.modules._tasks import Tagging


class TokenClassifier(Classifier):
    """Embedding, encoder and a linear head on each position, with the arguments of `Classifier`.

    Batches are ``((inputs, lengths), targets)``, with targets of shape ``[batch, time]``. The loss
    and the metrics leave out the padding, whatever its targets are, and targets of -100.

    Example:
        >>> import torch
        >>> model = TokenClassifier(vocab_size=100, num_classes=3)
        >>> model(torch.tensor([[5, 8], [7, 0]]), [2, 1]).shape
        torch.Size([2, 2, 3])
    """

    _task: Tagging = Tagging()

    def forward(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """Return logits, ``[batch, time, num_classes]``. The arguments are `encode`'s."""
        lengths = as_lengths(lengths)
        features = clear_padding(self.encode(inputs, lengths), lengths)
        logits: Tensor = self._check_built()(self.dropout(features))
        return logits[:, : inputs.shape[1]]

    def tag(
        self, sentences: Iterable[Sequence[str]], batch_size: int = 64
    ) -> list[list[str | None]]:
        """Return a label for each word, or ``None`` for one that is blank.

        Args:
            sentences: Each a list of words. One that is past ``max_length`` is tagged in pieces.
            batch_size: Sentences to run at once.
        """
        listed = list(sentences)
        if any(isinstance(words, str) for words in listed):
            raise InputError("sentences holds a string, but each must be a list of words.")
        tokenizer = self._tokenizer()
        tokens = tokenizer.encode_words(listed)
        pieces = tokenizer.pieces(listed, tokens.cut)
        rows = [listed[index][words] for index, words in pieces]
        tokens = tokenizer.encode_words(rows) if tokens.cut else tokens
        outputs = logits_by_row(self, tokens, batch_size)
        decoded = [self._task.decode(logits[None], rows)[0] for logits in outputs]
        tagged = self._current_task().tag_words(decoded, rows, tokens)
        tags: list[list[str | None]] = [[] for _ in listed]
        for (index, _), words in zip(pieces, tagged, strict=True):
            tags[index] += [label for _, label, _ in words]
        return tags

    def _may_read_batches_otherwise(self) -> bool:
        return overrides(self, TokenClassifier, *READERS)
