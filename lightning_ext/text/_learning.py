"""Learning a vocabulary of byte pairs."""

import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

WORD_START = "▁"
BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))

_PAD, _UNKNOWN, _SEPARATOR = "[PAD]", "[UNK]", "[SEP]"
_ADDRESS = re.compile(r"://|www\.|^#|^\W*@\w|\w@\w+\.")


def learn(
    texts: Iterable[str], max_vocab_size: int, min_frequency: int, *, lowercase: bool, pairs: bool
) -> tuple[str, int | None]:
    """Return a ``tokenizers.Tokenizer`` as JSON and, for ``pairs``, the id of its separator."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token=_UNKNOWN))
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)]
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(WORD_START)]
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(WORD_START)])
    fallback = BYTES if max_vocab_size >= 2 * len(BYTES) else ()  # or they would crowd out words
    trainer = trainers.BpeTrainer(
        vocab_size=max_vocab_size - len(fallback),
        min_frequency=min_frequency,
        special_tokens=[_PAD, _UNKNOWN, *[_SEPARATOR] * pairs],
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    separator = backend.token_to_id(_SEPARATOR)
    if pairs:
        backend.post_processor = processors.TemplateProcessing(
            single="$A", pair=f"$A {_SEPARATOR} $B:1", special_tokens=[(_SEPARATOR, separator)]
        )
    definition = json.loads(backend.to_str())
    # Only added tokens are looked for in a text. Brackets are split off, so no merge spells these.
    definition["added_tokens"] = []
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {token: index for index, token in enumerate(fallback, len(vocabulary))}
    definition["model"]["byte_fallback"] = bool(fallback)
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":")), separator


def is_learnt(backend: Any) -> bool:
    """Say whether a tokenizer was made by `learn`, in any release."""
    if backend.pre_tokenizer is None:
        return False
    steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", ())
    kinds = [step["type"] for step in steps]
    return kinds == ["BertPreTokenizer", "Metaspace"] and backend.id_to_token(1) == _UNKNOWN


def case_matters(texts: Iterable[str]) -> bool:
    """Say whether words mix cases as codes and formulas do, and prose in any style does not.

    Example:
        >>> case_matters(["CC(=O)Oc1ccccc1", "CCO"]), case_matters(["NEW Offer: an iPhone for you"])
        (True, False)
    """
    words = [word for text in texts for word in text.split() if not _ADDRESS.search(word)]
    mixed = sum(word.isascii() and _mixes_cases(word) for word in words)
    return mixed > 0.3 * sum(any(map(str.isalpha, word)) for word in words)


def _mixes_cases(word: str) -> bool:
    rest = re.sub(r"^[^A-Za-z]*[A-Za-z]|'[a-z]+", "", word)
    return rest != rest.lower() and not word.isupper() and not word.istitle()
