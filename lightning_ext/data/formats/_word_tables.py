"""Sentences from a table that has a word in each row, such as ``Sentence #,Word,POS,Tag``."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, cast

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import as_list, fold, group_name, is_id, preview
from lightning_ext.data.formats._conll import (
    ONE_WORD_NAMES,
    TAG_NAMES,
    WORD_NAMES,
    Sentence,
    TagOptions,
    Word,
    find_column,
    named,
    sole_tag_column,
)
from lightning_ext.data.formats._table import SAMPLE_ROWS, Row, Table, TableOptions

_SENTENCE = re.compile(r"(sentence|sent) ?(id|idx|index|no\.?|nr|num|number)?")
_MOST_TITLE_ROWS = 30


def options_for_words(lines: Sequence[str], options: TagOptions) -> TableOptions | None:
    """Return how to read a file as a table, if one of its first lines is such a table's header."""
    for line in lines[:_MOST_TITLE_ROWS]:
        for delimiter in ",;|\t":
            cells = [cell.strip('" \n') for cell in line.split(delimiter)]
            if not _is_header(cells, options):
                continue
            if delimiter != "\t":
                return TableOptions(delimiter=delimiter, encoding=options.encoding)
            if line is lines[0] and any(_SENTENCE.fullmatch(fold(cell)) for cell in cells):
                quotes = any('""' in each or '","' in each for each in lines)
                return TableOptions(delimiter="\t", encoding=options.encoding, quotes=quotes)
    return None


def _is_header(cells: Sequence[str], options: TagOptions) -> bool:
    names = set(map(fold, cells))
    if len(cells) < 2 or any(len(name.split()) > 3 for name in names):
        return False
    has_word = not names.isdisjoint({*ONE_WORD_NAMES, fold(options.text_column or "word")})
    has_tag = not names.isdisjoint({*TAG_NAMES, fold(options.label_column or "tag")})
    has_sentence = any(map(_SENTENCE.fullmatch, names))
    return (has_word and (has_tag or has_sentence)) or (
        has_sentence and "text" in names and has_tag
    )


def headed(table: Table, options: TagOptions) -> tuple[list[str], list[Row], Iterator[Row]] | None:
    """Return a table's names, its first rows and all of its rows, unless it has no such header."""
    first, names = list(islice(table.rows, SAMPLE_ROWS)), table.columns
    if names is None:
        top = [list(map(preview, cells)) for _, cells in first[:_MOST_TITLE_ROWS]]
        at = next((at for at, cells in enumerate(top) if _is_header(cells, options)), None)
        if at is None:
            return None
        names, first = top[at], first[at + 1 :]
    return names, first, chain(first, table.rows)


def has_a_word_in_each_row(names: list[str], first: list[Row], options: TagOptions) -> bool:
    """Tell such a table from one with a sentence in each row, as a text or as a list of words."""
    at = named(names, [fold(options.text_column), *WORD_NAMES])
    if at is None or not _is_header(names, options):
        return False
    cells = [row[at] for _, row in first if at < len(row)]
    whole = sum(len(as_list(cell) or preview(cell).split()) > 1 for cell in cells)
    return whole <= len(cells) / 3


def sentences_in_rows(
    table: Table,
    names: list[str],
    first: list[Row],
    rows: Iterator[Row],
    options: TagOptions,
    *,
    labelled: bool,
) -> Iterator[Sentence]:
    """Yield the sentences. One ends where its name changes or, if it has none, at an empty row."""

    def full(cells: Sequence[Any]) -> list[Any]:
        return [*cells, *[None] * (len(names) - len(cells))]

    sample = [shown for _, cells in first if any(shown := list(map(preview, full(cells))))]
    if not sample:
        return
    columns = list(zip(*sample, strict=False))[: len(names)]
    word_at, tag_at, group_at = (
        find_column(option, names, len(names), options, table.name)
        for option in ("text_column", "label_column" if labelled else None, "group_column")
    )
    word_at = cast(int, named(names, WORD_NAMES)) if word_at is None else word_at
    if labelled and tag_at is None:
        tag_at = sole_tag_column(columns, names, word_at, named(names, TAG_NAMES), table.name)
    marks = [at for at, name in enumerate(names) if _marks_sentences(name, columns[at])]

    words: list[Word] = []
    current, group = dict[int, str](), None
    for number, cells in rows:
        if any(map(preview, cells[len(names) :])):
            raise InputError(
                f"{table.name}, {table.unit} {number}: there are more cells than the header has. "
                f"Put quotes around a word that holds {table.delimiter or ','!r}."
            )
        cells = full(cells)
        if cells[: len(names)] == names:  # files that were joined repeat their header
            continue
        tag = None if tag_at is None else cells[tag_at]
        is_word = preview(cells[word_at]) or preview(tag)
        given = {at: group_name(cells[at]) for at in (*marks, group_at) if at is not None}
        now = current | {at: name for at, name in given.items() if name}
        if words and (now != current or not (is_word or marks)):
            yield Sentence(words[0][0], words, group)
            words = []
        current, group = now, None if group_at is None else now.get(group_at, "")
        if is_word:
            words.append((cast(int, number), cells[word_at], tag))
    if words:
        yield Sentence(words[0][0], words, group)


def _marks_sentences(name: str, values: Sequence[str]) -> bool:
    """Say whether a column names the sentences, or is an id that stays for several words."""
    stays = sum(not b or a == b for a, b in pairwise(values)) > len(values) / 2
    return bool(_SENTENCE.fullmatch(fold(name))) or (is_id(name) and stays)
