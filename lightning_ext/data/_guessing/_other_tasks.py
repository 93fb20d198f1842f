"""Signs that rows which were read as one text and one class are meant for another task."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from lightning_ext._core import InputError
from lightning_ext.data._formats._files import decode, open_bytes, read_lines
from lightning_ext.data._notices import listed, shown
from lightning_ext.data._values import (
    MULTILABEL,
    REGRESSOR,
    SEPARATORS,
    TAGGER,
    as_list,
    is_missing,
    is_number,
)

_TAG = re.compile(r"O|[BIESLU]-\S+")
_TAGGED_RECORD = re.compile(r'"(tokens|words)"\s*:\s*\[.*tags"\s*:\s*\[')


def label_signs(classes: Collection[str]) -> str:
    """Say what else the classes look like, and how to train on that. It is empty if nothing."""
    signs = []
    if joined := _joined(classes):
        signs.append(f"Labels such as {_some(joined)} look like several each: use {MULTILABEL}.")
    numbers = [name for name in classes if is_number(name)]
    real = [name for name in numbers if not name.lstrip("+-").isdecimal()]
    words = [name for name in classes if not is_missing(name) and not is_number(name)]
    if len(real) >= 3 and len(words) <= len(numbers) / 20:
        signs.append(f"Labels such as {_some(real)} look like real numbers: use {REGRESSOR}.")
    return " ".join(signs)


def _some(names: list[str]) -> str:
    return listed(list(map(shown, names[:3])))


def _joined(classes: Collection[str]) -> list[str]:
    """Return the classes that are made of others. A name with a comma in it is not."""
    if lists := [name for name in classes if name[0] == "[" and len(as_list(name) or ()) > 1]:
        return lists
    for separator in SEPARATORS:
        split = {n: [p.strip() for p in n.split(separator)] for n in classes if separator in n}
        # A level of a hierarchy keeps its place. A label also comes first, or alone.
        first = {*classes, *(parts[0] for parts in split.values())}
        joined = [name for name, parts in split.items() if first.issuperset(parts)]
        if joined and len(joined) >= len(split) / 2:
            return joined
    return []


def tagging_signs(path: Path | None, encoding: str | None) -> str:
    """Say that a file holds a word and its tag on each line, if it does."""
    lines: list[str] = []
    if path is not None and path.is_file():
        with (
            suppress(InputError),
            open_bytes(path) as stream,
            decode(stream, str(path), encoding) as text,
        ):
            lines = list(islice(read_lines(text, str(path)), 300))
    rows = [line.split() for line in lines if not line.startswith("# ")]
    words = [row for row in rows if row]
    even = bool(words) and sum(len(row) == len(words[-1]) > 1 for row in words) >= 0.95 * len(words)
    breaks = sum(bool(row) and not after for row, after in pairwise(rows))
    tags = [cell for row in words for cell in {row[0], row[-1]} if _TAG.fullmatch(cell)]
    marked = len(tags) >= 0.9 * len(words) and "O" in tags and len(set(tags)) > 1
    in_sentences = max(3, len(words) / 60) <= breaks <= len(words) / 3
    if (even and (marked or in_sentences)) or (lines and _TAGGED_RECORD.search(lines[0][:5000])):
        return f"It looks like sentences with a tag for each word: use {TAGGER}."
    return ""
