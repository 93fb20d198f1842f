"""Sentences from lines of text: one word a line as in CoNLL files or, to tag, a sentence a line."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

from lightning_ext._core import InputError
from lightning_ext.data._formats._files import read_lines
from lightning_ext.data._formats._table import SAMPLE_ROWS
from lightning_ext.data._guessing._tag_columns import (
    CONLL_U_WIDTH,
    Line,
    TagColumns,
    TagOptions,
    choose_tag_columns,
    has_columns,
    is_tag,
)
from lightning_ext.data._notices import at, counted, inform, shown, warn
from lightning_ext.text import split_words

Word = tuple[int, Any, Any]  # where it is, the word, and its tag

_METADATA = re.compile(r"#\s*\w[\w. -]{0,100}=|#(begin|end) |# new(doc|par)|# id \S")


def sentences_in_lines(
    text: IO[str], name: str, options: TagOptions, *, labelled: bool
) -> Iterator[list[Word]]:
    """Yield a file's sentences."""
    sample = list(islice((line for line in _split(read_lines(text, name)) if line[1]), SAMPLE_ROWS))
    # A word can be # or a hashtag, so the other lines must first show what a word's line is like.
    sure = [line for line in sample if not line[1][0].startswith("#")]
    sure = sure or [line for line in sample if not _METADATA.match(" ".join(line[1]))]
    if not sure:
        return
    opening = list(islice(read_lines(text, name), sure[0][0]))
    marked = "\t" in opening[-1].strip() or any(map(_METADATA.match, opening))
    if not labelled and not has_columns(sure, name, options, marked=marked):
        inform(f"{name}: each line is read as a sentence, and split at spaces and punctuation.")
        for number, line in enumerate(read_lines(text, name), 1):
            if words := split_words(line):
                yield [(number, word, None) for word in words]
        return
    columns = choose_tag_columns(sure, name, options, labelled=labelled)
    if columns.tag < columns.word and labelled:
        inform(f"{name}: tags from column {columns.tag}, words from column {columns.word}.")
    yield from _sentences(_split(read_lines(text, name)), name, columns)


def _split(lines: Iterable[str]) -> Iterator[Line]:
    """Yield each line's cells. A line between sentences has none."""
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" \t\n").lstrip(" ")
        if not line.strip() or line.startswith("-DOCSTART-"):
            yield number, []
            continue
        cells = line.split("\t" if "\t" in line else " ")
        if "" in cells or ("\t" in line and " " in line):
            first, *others = (cell.strip(" ") for cell in cells)
            cells = [first, *filter(None, others)]
        yield number, cells


def _sentences(lines: Iterable[Line], name: str, columns: TagColumns) -> Iterator[list[Word]]:
    width, word_at, tag_at = columns.width, columns.word, columns.tag
    conll_u = columns.numbered and width == CONLL_U_WIDTH
    doubtful: dict[bool, list[int]] = {True: [], False: []}  # by whether taken for a comment
    sentence: list[Word] = []
    for number, cells in lines:
        if not cells or cells == columns.header:
            if sentence:
                yield sentence
            sentence = []
            continue
        if cells[0].startswith("#") and (columns.numbered or not sentence):
            is_comment, is_certain = _judge(cells, columns)
            if not is_certain:
                doubtful[is_comment].append(number)
            if is_comment:
                continue
        if len(cells) == 1 and word_at == 0:
            sentence.append((number, cells[0], None))
        elif len(cells) != width:
            raise InputError(
                f"{name}, line {number}: there are {len(cells)} columns, but most lines have "
                f"{width}: {shown(cells, 80)}. Put one word on each line, and separate the columns "
                "by tabs if a word holds a space."
            )
        elif not conll_u or cells[0].isdigit():  # a range such as 1-2 repeats the words after it
            sentence.append((number, cells[word_at], cells[tag_at]))
    if sentence:
        yield sentence
    for is_comment, numbers in doubtful.items():
        if numbers:
            reading = "a comment, and left out" if is_comment else "a word with its tag"
            warn(
                f"{name} has {counted(len(numbers), 'line')} starting with # that could be a word "
                f"or a comment ({at('line', numbers)}). Each was read as {reading}. To be sure, "
                "write comments as '# name = value', and give words as many columns as the others."
            )


def _judge(cells: list[str], columns: TagColumns) -> tuple[bool, bool]:
    """Say whether a line that starts with ``#`` is a comment, and whether that is certain."""
    tag = cells[columns.tag] if len(cells) == columns.width > 1 else None
    hashtag = cells[0] != "#" and " " not in cells[0]
    if columns.numbered:
        return True, True
    if hashtag and tag and is_tag(tag, columns.tags):
        return False, True
    if _METADATA.match(" ".join(cells)):
        return True, len(cells) > 1
    if len(cells) == 1:
        return columns.word > 0, True
    if tag is None or " " in cells[0] + tag:
        return True, columns.width > 1 and not is_tag(cells[-1], columns.tags)
    if hashtag or is_tag(tag, columns.tags) or (tag == tag.upper() and not tag.isdigit()):
        return False, True
    # What is left is # and a few plain words, or the word # with a tag that is new.
    return len(cells) > 3 or all(_kind(tag) != _kind(other) for other in columns.tags), False


def _kind(tag: str) -> tuple[bool, bool]:
    return tag.islower(), tag.isdigit()
