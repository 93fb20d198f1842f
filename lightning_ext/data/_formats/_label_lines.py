"""Lines that each hold a label, a space and the text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import mean

from lightning_ext.data._column_names import ANY_LABEL_NAME, ANY_TEXT_NAME, fold
from lightning_ext.data._formats._table import Row, Table
from lightning_ext.data._notices import listed, warn

PREFIX = "__label__"  # fastText's
_CODE = re.compile(r"[-+]?\d+(\.0)?|\w+[_:]\w+")  # no sentence starts like this on every line


def start_with_labels(sample: list[str]) -> bool:
    """Tell labels from the first words of plain sentences, which also repeat."""
    pairs = [line.split(maxsplit=1) for line in sample if line.strip()]
    if pairs and _is_header(pairs[0]):
        return True
    pairs = [pair for pair in pairs if len(pair) == 2]
    if len(pairs) <= sum(bool(line.strip()) for line in sample) / 2:
        return False
    if mean(_is_code(first, rest) for first, rest in pairs) > 0.8:
        return True
    counts = Counter(first for first, _ in pairs)
    lone = sum(count == 1 for count in counts.values())
    reads_on = mean(first.istitle() and rest[0].islower() for first, rest in pairs)
    return len(counts) < len(pairs) and lone <= max(2, len(pairs) / 10) and reads_on < 0.5


def _is_code(first: str, rest: str) -> bool:
    in_capitals = len(first) > 1 and first.isupper() and not rest.isupper()
    return in_capitals or first.startswith(PREFIX) or bool(_CODE.fullmatch(first))


def report_ordinary_words(sample: list[str], name: str) -> None:
    """Warn if the labels are words that the texts often use, as the openings of sentences are."""
    lines = [line.split() for line in sample if line.strip()]
    labels = {words[0] for words in lines if not _CODE.fullmatch(words[0])}
    if mean(not labels.isdisjoint(words[1:]) for words in lines) > 0.2:
        warn(
            f"{name}: each line's first word was read as its label ({listed(sorted(labels))}). If "
            "that is right, set delimiter to space. If not, give each line a label."
        )


def label_line_table(lines: Iterable[str], name: str, header: bool | None) -> Table:
    """Read each line's first word as its label, and any more that fastText's prefix marks."""
    return Table(
        name, _rows(lines, name, header), columns=["label", "text"], form="label, space, text"
    )


def _rows(lines: Iterable[str], name: str, header: bool | None) -> Iterator[Row]:
    pairs = ((number, line.split(maxsplit=1)) for number, line in enumerate(lines, 1))
    for index, (number, pair) in enumerate(each for each in pairs if each[1]):
        if header is not False and (_is_header(pair) or (header and index == 0)):
            continue
        label, text = pair if len(pair) == 2 else (pair[0], "")
        labels = [label.removeprefix(PREFIX)]
        while text.startswith(PREFIX):
            label, text, *_ = (*text.split(maxsplit=1), "")
            labels.append(label.removeprefix(PREFIX))
        yield number, (labels if len(labels) > 1 else labels[0], text)


def _is_header(pair: list[str]) -> bool:
    short = len(pair) == 2 and len(pair[1]) < 20
    return short and fold(pair[0]) in ANY_LABEL_NAME and fold(pair[1]) in ANY_TEXT_NAME
