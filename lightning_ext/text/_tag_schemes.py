"""Tags that mark entities: which scheme they follow, and the spans that they stand for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

_TYPED = re.compile(r"([BIESLUM])[-_](.+)")
_ROLES = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES are BIOES in other letters
_UNTYPED = "entity"
_SLIPS_PER_ENTITY = 0.05  # annotators make a few, and so does cutting a file into passages


class Tag(NamedTuple):
    """A word's role, one of ``B``, ``I``, ``O``, ``E`` and ``S``, and its entity's type."""

    role: str
    type: str


class Span(NamedTuple):
    """An entity of the words from ``start`` up to, but not including, ``stop``."""

    type: str
    start: int
    stop: int


OUTSIDE = Tag("O", "")


def parse_tags(labels: Iterable[str]) -> list[Tag] | None:
    """Return what each label means, or ``None`` unless all of them are tags of entities.

    Example:
        >>> parse_tags(["O", "U-place"]), parse_tags(["NOUN", "O"])
        ([Tag(role='O', type=''), Tag(role='S', type='place')], None)
    """
    labels = list(labels)
    bare = set("BIESLUM") if {"B", "I"} <= set(labels) or set(labels) == set("BMES") else set()
    tags = []
    for label in labels:
        if typed := _TYPED.fullmatch(label):
            tags.append(Tag(_ROLES.get(typed[1], typed[1]), typed[2]))
        elif label in bare:
            tags.append(Tag(_ROLES.get(label, label), _UNTYPED))
        elif label == "O":
            tags.append(OUTSIDE)
        else:
            return None
    return tags if set(tags) - {OUTSIDE} else None


def continues(before: Tag, tag: Tag) -> bool:
    """Say whether a word is in the entity of the word before it."""
    return before.role in "BI" and tag.role in "IE" and before.type == tag.type


def spans(tags: Iterable[Tag]) -> list[Span]:
    """Return a sentence's entities as conlleval and seqeval read them, in any scheme.

    Example:
        >>> spans(parse_tags(["I-name", "I-name", "B-name", "O"]))
        [Span(type='name', start=0, stop=2), Span(type='name', start=2, stop=3)]
    """
    found: list[Span] = []
    for index, (before, tag) in enumerate(pairwise([OUTSIDE, *tags])):
        if continues(before, tag):
            found[-1] = Span(tag.type, found[-1].start, index + 1)
        elif tag != OUTSIDE:
            found.append(Span(tag.type, index, index + 1))
    return found


def tags_of(entities: Iterable[Span], length: int, scheme: str) -> list[Tag]:
    """Undo `spans`, for a sentence of ``length`` words."""
    tags = [OUTSIDE] * length
    for kind, start, stop in sorted(entities, key=lambda span: span.start):
        roles = ["B", *"I" * (stop - start - 1)]
        if scheme == "BIOES":
            roles[-1] = "E" if len(roles) > 1 else "S"
        elif scheme == "IOB1" and (start == 0 or tags[start - 1].type != kind):
            roles[0] = "I"
        tags[start:stop] = [Tag(role, kind) for role in roles]
    return tags


def may_follow(scheme: str, before: Tag, tag: Tag) -> bool:
    """Say whether a scheme allows two tags in a row. A sentence has `OUTSIDE` at both ends."""
    if scheme == "IOB1":  # B only parts two entities of one type
        return tag.role != "B" or before.type == tag.type
    must_continue = tag.role in "IE" or (scheme == "BIOES" and before.role in "BI")
    return not must_continue or continues(before, tag)


def find_scheme(labels: Sequence[str], sentences: Iterable[Sequence[str]]) -> str | None:
    """Return ``"BIO"``, ``"IOB1"`` or ``"BIOES"``, if the sentences' labels keep to it.

    Args:
        labels: All that the model has. Any other stands for a word that has no tag.
        sentences: Each a label for each word.
    """
    tags = parse_tags(labels)
    if tags is None:
        return None
    meaning = {"O": OUTSIDE} | dict(zip(labels, tags, strict=True))
    pairs = Counter(
        (meaning[before], meaning[label])
        for row in sentences
        for before, label in pairwise(["O", *row, "O"])
        if before in meaning and label in meaning
    )
    entities = sum(n for pair, n in pairs.items() if pair[1] != OUTSIDE and not continues(*pair))

    def slips(scheme: str) -> int:
        return sum(count for pair, count in pairs.items() if not may_follow(scheme, *pair))

    candidates = ["BIOES"] if any(tag.role in "ES" for tag in tags) else ["BIO", "IOB1"]
    scheme = min(candidates, key=slips)
    can_open = {tag.type for tag in tags if may_follow(scheme, OUTSIDE, tag)}
    finds_each_type = all(tag.type in can_open for tag in tags)
    followed = entities and slips(scheme) <= _SLIPS_PER_ENTITY * entities
    return scheme if followed and finds_each_type else None
