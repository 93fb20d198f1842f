"""Entities as labelling tools export them: a text, and where each one starts and ends in it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import is_list, label_name
from lightning_ext.data._messages import shown
from lightning_ext.text import word_spans

_SPAN_FIELDS = ("entities", "spans", "label", "labels")


def tagged_by_spans(fields: Mapping[str, Any], where: str) -> tuple[list[str], list[str]] | None:
    """Return a record's words and their BIO tags, or ``None`` if it is not a text with spans.

    Example:
        >>> tagged_by_spans({"text": "To New York.", "label": [[3, 11, "place"]]}, "line 1")
        (['To', 'New', 'York', '.'], ['O', 'B-place', 'I-place', 'O'])
    """
    text, lists = fields.get("text"), [fields.get(name) for name in _SPAN_FIELDS]
    if isinstance(fields.get("data"), Mapping) and fields.get("annotations"):  # Label Studio's
        results = fields["annotations"][0].get("result", ())
        text, lists = fields["data"].get("text"), [[r["value"] for r in results if "value" in r]]
    given = [list(each) for each in lists if each is not None and is_list(each)]
    items = max(given, key=len, default=None)
    if not isinstance(text, str) or items is None or (not items and "tags" in fields):
        return None
    if not all(isinstance(item, Mapping) or is_list(item) for item in items):
        return None
    spans = sorted({_span(item, text, where) for item in items})
    for first, second in pairwise(spans):
        if second[0] < first[1]:
            raise InputError(
                f"{where}: the spans {list(first)} and {list(second)} overlap, but a word has one "
                "tag. Keep one of them."
            )
    words, tags, opened = [], [], None
    edges = sorted({edge for span in spans for edge in span[:2]})
    for start, end in word_spans(text):  # a span may end within a word, as in Paris-based
        for left, right in pairwise([start, *(e for e in edges if start < e < end), end]):
            span = next((each for each in spans if each[0] <= left < each[1]), None)
            words.append(text[left:right])
            tags.append(f"{'I' if span == opened else 'B'}-{span[2]}" if span else "O")
            opened = span
    return words, tags


def _span(item: Any, text: str, where: str) -> tuple[int, int, str]:
    parts, quoted = list(item), None
    if isinstance(item, Mapping):
        names = ("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type")
        parts = [next((item[name] for name in each if name in item), None) for each in names]
        quoted = item.get("text")
    start, end, kind, *_ = *parts, None, None, None
    kinds = list(kind) if kind is not None and is_list(kind) else [kind]
    fits = isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)
    if not fits or len(kinds) != 1 or not isinstance(kinds[0], str | int):
        raise InputError(
            f"{where}: found the span {shown(item, 80)}, but each must be a start, an end and one "
            f"label, within the {len(text):,} characters of the text."
        )
    if isinstance(quoted, str) and quoted.strip() != text[start:end].strip():
        raise InputError(
            f"{where}: the span of {shown(quoted)} points at {shown(text[start:end])}. Count its "
            "start and end in characters of the text as it is saved."
        )
    return start, end, label_name(kinds[0])
