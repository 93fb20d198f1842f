"""What the two DataModules of text share: learning a tokenizer, and encoding with one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_ext._core import check_count
from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import counted, progress, warn
from lightning_ext.text import EncodedTexts, Tokenizer

_DEFAULT_MAX_LENGTH = 256
_CHARACTERS_IN_A_TOKEN = 16  # generous: what lies past this many for each token will be cut
_TEXTS_AT_ONCE = 16_384


@dataclass(frozen=True)
class TokenizerOptions:
    """The DataModules' arguments of the same names."""

    max_length: int | None
    max_vocab_size: int
    min_frequency: int
    lowercase: bool

    def __post_init__(self) -> None:
        for name in ("max_length", "max_vocab_size", "min_frequency"):
            if name != "max_length" or self.max_length is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name)))

    def train(self, texts: Iterable[str]) -> Tokenizer:
        """Learn a tokenizer from as much of each text as the model will see."""
        max_length = self.max_length or _DEFAULT_MAX_LENGTH
        seen = max_length * _CHARACTERS_IN_A_TOKEN
        return Tokenizer.train(
            (text[:seen] for text in progress(texts, "Learning the vocabulary")),
            max_length=max_length,
            max_vocab_size=self.max_vocab_size,
            min_frequency=self.min_frequency,
            lowercase=self.lowercase,
        )

    def encode(
        self, examples: Examples, tokenizer: Tokenizer, how: Callable[[Sequence[Any]], EncodedTexts]
    ) -> EncodedTexts:
        """Encode with one of ``tokenizer``'s methods, showing progress and reporting cuts."""
        if self.max_length not in (None, tokenizer.max_length):
            warn(
                f"max_length={self.max_length} is ignored: the model has a tokenizer of its own, "
                f"which cuts at {tokenizer.max_length} tokens."
            )
        inputs = examples.inputs
        starts = progress(range(0, len(inputs), _TEXTS_AT_ONCE), "Encoding", unit=" blocks")
        parts = [how(inputs[start : start + _TEXTS_AT_ONCE]) for start in starts]
        num_cut = sum(part.num_cut for part in parts)
        if num_cut:
            warn(
                f"{examples.source}: cut {num_cut:,} of {counted(len(inputs), 'text')} at "
                f"{tokenizer.max_length} tokens. To keep more, train with a larger max_length."
            )
        words = [part.words for part in parts if part.words is not None]
        return EncodedTexts(
            np.concatenate([part.ids for part in parts]),
            np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
            num_cut,
            np.concatenate(words) if words else None,
        )
