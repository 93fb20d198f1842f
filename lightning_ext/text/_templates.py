"""Where a tokenizer's special tokens go, and how a pretrained one comes to take pairs or words."""

import json
from typing import Any

import tokenizers
from tokenizers import processors

from lightning_ext._core import InputError

_PLACEHOLDER = 2**31 - 1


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
