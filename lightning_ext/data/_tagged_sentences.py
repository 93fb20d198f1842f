"""Sentences with a tag for each word, from CoNLL-style files, JSON Lines or lists."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._cells import CellError, cell_text
from lightning_ext.data._column_names import fold
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._files import decode, open_bytes, read_lines
from lightning_ext.data._formats._json import is_json, json_records
from lightning_ext.data._formats._records import is_list, named_records
from lightning_ext.data._formats._sources import Source, as_path
from lightning_ext.data._formats._table import SAMPLE_ROWS
from lightning_ext.data._notices import counted, inform, progress, shown, warn

_Word = tuple[int, Any, Any]  # where it is, the word, and its tag
_Line = tuple[int, list[str]]

_WORD_FIELDS = ("tokens", "words")
_TAG_FIELDS = ("tags", "labels", "ner tags", "pos tags")
_CONLL_U_WIDTH = 10
_COMMENT = re.compile(r"#\s*\w[\w. -]*=|# \S+ \S+ \S|#(begin|end) |# new(doc|par)")


def read_sentences(
    source: Source,
    name: str,
    text_column: int | None,
    label_column: int | None,
    encoding: str | None,
    *,
    labelled: bool,
) -> Examples:
    """Read sentences as lists of words and, if ``labelled``, their tags."""
    path = as_path(source)
    if path is None:
        examples = Examples(name, "position")
        records = enumerate(named_records(source, name, ("tokens", "tags")))
        return _collect(_from_records(records, examples, labelled), examples, labelled)
    examples = Examples(name)
    with open_bytes(path) as stream:
        text = decode(stream, name, encoding)
        if is_json(text, name):
            sentences = _from_records(json_records(text, name), examples, labelled)
        else:
            lines = _split_lines(read_lines(text, name))
            sentences = _from_lines(lines, name, text_column, label_column, labelled)
        return _collect(sentences, examples, labelled)


def _collect(sentences: Iterable[list[_Word]], examples: Examples, labelled: bool) -> Examples:
    untagged: list[int] = []
    spellings: dict[str, str] = {}  # so that a word's occurrences share one string
    for sentence in progress(sentences, f"Reading {examples.source}", " sentences"):
        words, tags = [], []
        for number, cell, tag in sentence:
            try:
                word = cell_text(cell)
            except CellError as error:
                raise error.at(examples.source, examples.unit, number) from None
            words.append(spellings.setdefault(word, word))
            if labelled:
                tags.append(examples.label(tag, number))
                if not tags[-1]:
                    untagged.append(number)
        examples.inputs.append(words)
        if labelled:
            examples.labels.append(tags)
    if not any(examples.inputs):
        raise InputError(f"{examples.source} is empty. It should hold one word and tag a line.")
    if untagged:
        warn(
            f"{examples.source} has {counted(len(untagged), 'word')} with no tag "
            f"({examples.at(untagged)}). The model sees such words, but is not scored on them."
        )
    examples.report_case_twins()
    words_read = counted(sum(map(len, examples.inputs)), "word")
    tags_read = f", {counted(len(examples.classes), 'tag')}" * labelled
    inform(
        f"{examples.source}: {counted(len(examples.inputs), 'sentence')}, {words_read}{tags_read}."
    )
    return examples


def _from_records(
    records: Iterable[tuple[int, Any]], examples: Examples, labelled: bool
) -> Iterator[list[_Word]]:
    for number, record in records:
        fields = {fold(k): v for k, v in record.items()} if isinstance(record, Mapping) else {}
        words: Any = next((fields[key] for key in _WORD_FIELDS if key in fields), None)
        tags: Any = next((fields[key] for key in _TAG_FIELDS if key in fields), None)
        where = f"{examples.source}, {examples.unit} {number}"
        if not is_list(words) or (labelled and not is_list(tags)):
            raise InputError(
                f"{where}: found {shown(record, 80)}, but a sentence needs a list of 'tokens'"
                + " and a list of 'tags'." * labelled
            )
        if labelled and len(words) != len(tags):
            raise InputError(
                f"{where}: there are {len(words)} words and {len(tags)} tags. Give each word one."
            )
        yield [(number, word, tags[i] if labelled else None) for i, word in enumerate(words)]


def _split_lines(lines: Iterable[str]) -> Iterator[_Line]:
    """Yield each line's cells. A line between sentences has none, and a comment is skipped."""
    in_sentence = False
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" \t\n")
        # A word can be # or a hashtag, so a comment must stand before a sentence and hold no tab.
        if not in_sentence and "\t" not in line and _COMMENT.match(line):
            continue
        in_sentence = bool(line.strip()) and not line.startswith("-DOCSTART-")
        separator = " *\t[ \t]*" if "\t" in line else " +"
        yield number, re.split(separator, line.lstrip(" ")) if in_sentence else []


def _from_lines(
    lines: Iterator[_Line], name: str, word_at: int | None, tag_at: int | None, labelled: bool
) -> Iterator[list[_Word]]:
    sample = list(islice(lines, SAMPLE_ROWS))
    filled = [cells for _, cells in sample if cells]
    if not filled:
        return
    width = Counter(map(len, filled)).most_common(1)[0][0]
    numbered = width > 2 and all(cells[0][:1].isdigit() for cells in filled)
    conll_u = numbered and width == _CONLL_U_WIDTH
    word_at = int(numbered) if word_at is None else word_at
    tag_at = (3 if conll_u else -1) if tag_at is None else tag_at
    used = [word_at, tag_at] if labelled else [word_at]
    if len({at % width for at in used if -width <= at < width}) < len(used):
        raise InputError(
            f"{name} has {counted(width, 'column')}, as in {shown(filled[0], 80)}, but "
            f"{counted(len(used), 'column')} at {used} should hold each word"
            f"{' and its tag' * labelled}. Separate columns by tabs or spaces, or set text_column "
            "and label_column to positions counted from 0."
        )
    sentence: list[_Word] = []
    for number, cells in chain(sample, lines, [(0, [])]):
        if not cells:
            if sentence:
                yield sentence
            sentence = []
        elif len(cells) == 1 and word_at == 0:
            sentence.append((number, cells[0], None))
        elif len(cells) != width:
            raise InputError(
                f"{name}, line {number}: there are {len(cells)} columns, but most lines have "
                f"{width}: {shown(cells, 80)}. Put one word on each line, and separate the columns "
                "by tabs if a word holds a space."
            )
        elif not conll_u or cells[0].isdigit():  # a range such as 1-2 repeats the words after it
            sentence.append((number, cells[word_at], cells[tag_at] if labelled else None))
