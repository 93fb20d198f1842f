"""What the two DataModules of text share: learning a tokenizer, and encoding with one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_ext._core import check_count
from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import counted, progress, warn
from lightning_ext.text import EncodedTexts, Piece, Tokenizer

DEFAULT_MAX_LENGTH = 256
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

    def train(self, texts: Iterable[str], *, whole: bool = False) -> Tokenizer:
        """Learn a tokenizer from as much of each text as the model will see: all, if ``whole``."""
        max_length = self.max_length or DEFAULT_MAX_LENGTH
        seen = None if whole else max_length * _CHARACTERS_IN_A_TOKEN
        return Tokenizer.train(
            (text[:seen] for text in progress(texts, "Learning the vocabulary")),
            max_length=max_length,
            max_vocab_size=self.max_vocab_size,
            min_frequency=self.min_frequency,
            lowercase=self.lowercase,
        )

    def encode(self, examples: Examples, tokenizer: Tokenizer) -> EncodedTexts:
        """Encode texts, and report those that lose their end."""
        self._report_ignored_length(tokenizer)
        tokens = _in_blocks(examples.inputs, tokenizer.encode)
        _report_cuts(examples, tokens, tokenizer, "text")
        return tokens

    def encode_words(
        self, examples: Examples, tokenizer: Tokenizer, in_rows: Callable[[list[int]], Examples]
    ) -> tuple[Examples, EncodedTexts]:
        """Return rows and their tokens. ``in_rows`` cuts up the sentences that are too long."""
        self._report_ignored_length(tokenizer)
        tokens = _in_blocks(examples.inputs, tokenizer.encode_words)
        if tokens.cut:
            examples = in_rows(tokens.cut)
            tokens = _in_blocks(examples.inputs, tokenizer.encode_words)
            _report_cuts(examples, tokens, tokenizer, "row")  # each is one very long word
        return examples, tokens

    def _report_ignored_length(self, tokenizer: Tokenizer) -> None:
        if self.max_length not in (None, tokenizer.max_length):
            warn(
                f"max_length={self.max_length} is ignored: the model has a tokenizer of its own, "
                f"which cuts at {tokenizer.max_length} tokens."
            )


def in_pieces(sentences: Examples, pieces: list[Piece], size: str) -> Examples:
    """Return the pieces, of at most ``size``, as examples, and report the sentences so cut."""
    counts = Counter(index for index, _ in pieces)
    if cut := [index for index, count in counts.items() if count > 1]:
        warn(
            f"{sentences.source}: cut {len(cut):,} of {counted(len(counts), 'sentence')} into "
            f"{sum(counts[index] for index in cut):,} pieces of at most {size} "
            f"({sentences.at([sentences.positions[index] for index in cut])}). Every word is "
            "kept. If these are several sentences, put a blank line after each."
        )
    return sentences.in_pieces(pieces)


def _report_cuts(examples: Examples, tokens: EncodedTexts, tokenizer: Tokenizer, noun: str) -> None:
    if tokens.cut:
        warn(
            f"{examples.source}: cut {tokens.num_cut:,} of {counted(len(examples.inputs), noun)} "
            f"at {tokenizer.max_length} tokens "
            f"({examples.at([examples.positions[index] for index in tokens.cut])}). To keep more, "
            "train with a larger max_length."
        )


def _in_blocks(inputs: list[Any], encode: Callable[[Sequence[Any]], EncodedTexts]) -> EncodedTexts:
    """Encode a block at a time, to show progress."""
    starts = range(0, len(inputs), _TEXTS_AT_ONCE)
    blocks = progress(starts, "Encoding", unit=" blocks")
    parts = [encode(inputs[start : start + _TEXTS_AT_ONCE]) for start in blocks]
    words = [part.words for part in parts if part.words is not None]
    return EncodedTexts(
        np.concatenate([part.ids for part in parts]),
        np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
        [start + index for start, part in zip(starts, parts, strict=True) for index in part.cut],
        np.concatenate(words) if words else None,
    )
