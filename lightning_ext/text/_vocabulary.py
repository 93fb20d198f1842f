"""Learn a vocabulary of byte pairs, or adapt a pretrained tokenizer to pairs or to words."""

import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lightning_ext._utils.errors import InputError

WORD_START = "▁"
BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))

_PAD, _UNKNOWN, _SEPARATOR = "[PAD]", "[UNK]", "[SEP]"
_ADDRESS = re.compile(r"://|www\.|^#|^\W*@\w|\w@\w+\.")

_PLACEHOLDER = 2**31 - 1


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
        special_tokens=[_PAD, _UNKNOWN, *([_SEPARATOR] if pairs else [])],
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


def template(backend: Any, texts: int) -> list[list[int]]:
    """Return the ids that the post-processor puts before, between and after one text or two."""
    probes = [backend.encode("", add_special_tokens=False) for _ in range(texts)]
    for probe in probes:
        probe.truncate(0)
        probe.pad(1, pad_id=_PLACEHOLDER)
    parts: list[list[int]] = [[]]
    for token in backend.post_process(*probes).ids:
        if token == _PLACEHOLDER:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens each text of a pair keeps, as ``tokenizers`` decides it.

    Example:
        >>> longest_first(2, 20, room=9), longest_first(20, 8, room=9)
        ((2, 7), (5, 4))
    """
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def with_pair_form(definition: str) -> tuple[str, int]:
    """Return a definition that marks the end of a pair's first text, and the id that does so."""
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    parts = template(backend, 2)
    if len(parts) == 3 and parts[1] and parts[1][0] not in parts[0]:
        separator = parts[1][0]
    else:
        separator = _add_pair_form(backend)
    spelling: Any = backend.id_to_token(separator)
    stored = json.loads(backend.to_str())
    if backend.model.token_to_id(spelling) == separator:  # so that no text can spell it
        stored["added_tokens"] = [t for t in stored["added_tokens"] if t["id"] != separator]
        apart = {"type": "Replace", "pattern": {"String": spelling}, "content": " ".join(spelling)}
        stored["normalizer"] = _followed_by(stored["normalizer"], apart)
    return json.dumps(stored, ensure_ascii=False), separator


def _add_pair_form(backend: Any) -> int:
    """Put a special token between the texts: best one that is meant to end a text."""
    before, after = template(backend, 1)
    unknown = getattr(backend.model, "unk_token", None)
    spare = {
        index: token.content.lower()
        for index, token in sorted(backend.get_added_tokens_decoder().items())
        if token.special and index not in before and token.content != unknown
    }
    if not spare:
        raise InputError(
            "The pretrained tokenizer has no special token to put between two texts. Choose "
            "another encoder for pairs, or give one text_column."
        )
    ends = ("sep", "/s", "eos", "end")
    separator: int = max(spare, key=lambda index: any(end in spare[index] for end in ends))
    start, end = ([f"t{index}" for index in part] for part in (before, after))
    backend.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", f"t{separator}", "$B", *end],
        special_tokens=[
            {"id": f"t{index}", "ids": [index], "tokens": [backend.id_to_token(index)]}
            for index in sorted({*before, separator, *after})
        ],
    )
    return separator


def with_leading_spaces(definition: str) -> str:
    """Return a definition in which a byte-level step reads each word as if after a space."""
    stored = json.loads(definition)
    splitter = stored.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    if not any(step.get("type") == "ByteLevel" and not step["add_prefix_space"] for step in steps):
        return definition
    # The step's own add_prefix_space would also act after each earlier split within a word.
    space = {"type": "Prepend", "prepend": " "}
    normalizer = stored["normalizer"] or {}
    if space in normalizer.get("normalizers", ()):
        return definition
    stored["normalizer"] = _followed_by(normalizer, space)
    for token in stored["added_tokens"]:
        token["normalized"] = False  # or it would get the space too
    return json.dumps(stored, ensure_ascii=False)


def _followed_by(normalizer: dict[str, Any] | None, step: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "normalizers": [normalizer, step] if normalizer else [step]}
