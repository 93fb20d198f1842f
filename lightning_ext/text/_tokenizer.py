"""Text to token ids, through Hugging Face ``tokenizers``."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from lightning_ext.text._pieces import Piece, cut_words

_PAD, _UNKNOWN = "[PAD]", "[UNK]"
_WORD_START = "▁"
_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class EncodedTexts:
    """Token ids in one flat array: text ``i`` is ``ids[offsets[i] : offsets[i + 1]]``.

    Attributes:
        ids: All token ids.
        offsets: One more than there are texts.
        cut: The indices of the texts that were longer than ``max_length``.
        words: For text given as words, beside each id: the index in its text of the word that
            the token starts, or -1 for a further piece or a special token.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    cut: list[int]
    words: NDArray[np.int32] | None = None

    @property
    def num_cut(self) -> int:
        """How many texts were longer than ``max_length``."""
        return len(self.cut)

    def word_positions(self) -> list[dict[int, int]]:
        """Return for each text where each of its words starts, if the word has any token."""
        assert self.words is not None
        rows = (self.words[start:stop].tolist() for start, stop in pairwise(self.offsets))
        return [{word: at for at, word in enumerate(row) if word >= 0} for row in rows]


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer, with the length at which it cuts.

    Args:
        definition: A ``tokenizers.Tokenizer`` as JSON.
        max_length: The most tokens in one text, special ones included.
        separator: For pairs of texts, the id of the token that ends the first of the two.
    """

    definition: str = field(repr=False)
    max_length: int
    separator: int | None = None

    @cached_property
    def _backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()
        return backend

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        *,
        max_length: int,
        max_vocab_size: int = 30_000,
        min_frequency: int = 2,
        lowercase: bool = True,
    ) -> "Tokenizer":
        """Learn byte pairs: frequent words are one token, and the rest split into pieces."""
        backend = tokenizers.Tokenizer(models.BPE(unk_token=_UNKNOWN))
        backend.normalizer = normalizers.Sequence(
            [
                normalizers.NFKC(),
                normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False),
            ]
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(_WORD_START)]
        )
        backend.decoder = decoders.Metaspace(_WORD_START)
        trainer = trainers.BpeTrainer(
            vocab_size=max_vocab_size,
            min_frequency=min_frequency,
            special_tokens=[_PAD, _UNKNOWN],
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str(), max_length)

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return int(self._backend.get_vocab_size())

    def spellings(self) -> list[str]:
        """Return each token's text, by id. One that starts a word starts with ``▁``."""
        return [self._backend.id_to_token(index) or "" for index in range(self.vocab_size)]

    def words(self) -> dict[str, int]:
        """Return the ids of the tokens that start a word, by their spelling."""
        vocabulary = self._backend.get_vocab().items()
        return {token[1:]: i for token, i in vocabulary if token[0] == _WORD_START and token[1:]}

    def normalise(self, word: str) -> str:
        """Spell a word as the vocabulary would."""
        return str(self._backend.normalizer.normalize_str(word)).strip()

    def encode(self, texts: Sequence[str]) -> EncodedTexts:
        """Encode texts, cutting each at ``max_length`` tokens."""
        return self._encode(texts, as_words=False)

    def encode_words(self, sentences: Sequence[Sequence[str]]) -> EncodedTexts:
        """Encode sentences that are split into words already, and note where each word starts."""
        return self._encode(sentences, as_words=True)

    def pieces(self, sentences: Sequence[Sequence[str]], cut: Iterable[int]) -> list[Piece]:
        """Cover all words of all sentences with pieces that are not cut, unless within one word.

        Args:
            sentences: Each a list of words.
            cut: The indices of those that `encode_words` cuts. The others stay whole.
        """
        slices = {index: self._slices(sentences[index]) for index in cut}
        return [
            (index, words)
            for index in range(len(sentences))
            for words in slices.get(index, [slice(0, None)])
        ]

    def decode(self, ids: list[int], mark: int | None = None) -> str:
        """Return the text as the model saw it, with an arrow before the token at index ``mark``."""
        parts = [ids] if mark is None else [ids[:mark], ids[mark:]]
        return " → ".join(self._backend.decode(part) for part in parts).strip()

    @property
    def _room(self) -> int:
        """The most tokens in one text, without the special ones."""
        return self.max_length - int(self._backend.num_special_tokens_to_add(False))

    def _slices(self, words: Sequence[str]) -> list[slice]:
        row = self._backend.encode(list(words), is_pretokenized=True, add_special_tokens=False)
        sizes = np.bincount(row.word_ids, minlength=len(words))
        return cut_words(words, sizes.tolist(), self._room)

    def _encode(self, texts: Sequence[Any], *, as_words: bool) -> EncodedTexts:
        room = self._room
        ids, words = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        lengths, cut = [0], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            rows = self._backend.encode_batch(
                list(texts[start : start + _TEXTS_AT_ONCE]),
                is_pretokenized=as_words,
                add_special_tokens=False,
            )
            for index, row in enumerate(rows, start):
                if len(row) > room:
                    cut.append(index)
                    row.truncate(room)
            rows = [self._backend.post_process(row) for row in rows]
            lengths += map(len, rows)
            ids.append(np.fromiter(chain.from_iterable(row.ids for row in rows), np.int32))
            if as_words:
                starts = chain.from_iterable(_word_starts(row.word_ids) for row in rows)
                words.append(np.fromiter(starts, np.int32))
        return EncodedTexts(
            np.concatenate(ids),
            np.cumsum(lengths, dtype=np.int64),
            cut,
            np.concatenate(words) if as_words else None,
        )


def _word_starts(word_ids: Iterable[int | None]) -> Iterator[int]:
    previous = None
    for word in word_ids:
        yield -1 if word is None or word == previous else word
        previous = word
