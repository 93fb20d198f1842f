"""Sentences with a tag for each word, from CoNLL-style files, JSON Lines or lists."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from lightning_ext._utils.errors import InputError
from lightning_ext.data._cells import CellError, cell_text, fold, is_list
from lightning_ext.data._examples import Examples
from lightning_ext.data._layout import lay_out
from lightning_ext.data._messages import Tally, counted, inform, progress, shown, silence, warn
from lightning_ext.data._texts import text_blocks
from lightning_ext.data.formats._conll import TagOptions, Word, sentences_in_lines
from lightning_ext.data.formats._files import decode, open_bytes
from lightning_ext.data.formats._records import class_names, is_json, json_records, named_records
from lightning_ext.data.formats._sources import Source, as_path, open_table
from lightning_ext.data.formats._table import TableOptions
from lightning_ext.text import split_words

_Sentence = tuple[int, list[Word]]  # where it starts, and its words
_Opened = tuple[Iterable[_Sentence], Examples]  # a file's sentences, and what to collect them in

_TEXTS_AT_ONCE = 2048
_WORD_FIELDS = ("tokens", "words", "text")
_TAG_FIELDS = ("tags", "labels", "ner tags", "pos tags")

_BINARY, _DELIMITED = {".parquet", ".pq", ".xlsx"}, {".csv", ".tsv"}
_ONE_WORD = {"word", "token", "form"}


def read_sentences(source: Source, name: str, options: TagOptions, *, labelled: bool) -> Examples:
    """Read sentences as lists of words and, if ``labelled``, their tags."""
    (examples,) = sentence_blocks(source, name, options, None, labelled=labelled)
    return examples


def sentence_blocks(
    source: Source, name: str, options: TagOptions, size: int | None, *, labelled: bool
) -> Iterator[Examples]:
    """Yield the sentences, ``size`` at a time or all at once, and then report on them all."""
    collect = partial(_collect, size=size, labelled=labelled)
    if (path := as_path(source)) is None:
        examples = Examples(name, "position", class_names=class_names(source, *_TAG_FIELDS))
        records = enumerate(named_records(source, name, ("tokens", "tags")))
        yield from collect(_from_records(records, examples, labelled), examples)
        return
    is_table = path.is_file() and is_table_of_texts(path, options.encoding)
    read = _from_table if is_table and not labelled else partial(_from_file, labelled=labelled)
    try:
        with read(path, name, options) as (sentences, examples):
            yield from collect(sentences, examples)
    except InputError:
        if not (is_table and labelled):
            raise
        raise InputError(
            f"{name} is a table, but a tagger learns from a word and its tag on each line, or "
            "from JSON Lines with lists of 'tokens' and 'tags'. For a label on each whole text, "
            "use SequenceClassifier (--model SequenceClassifier)."
        ) from None


def has_a_row_for_each(source: Source, name: str, encoding: str | None) -> bool:
    """Say whether the sentences to tag are a table's rows or records, and not lines of words."""
    if (path := as_path(source)) is None or is_table_of_texts(path, encoding):
        return True
    with open_bytes(path) as stream:
        return is_json(decode(stream, name, encoding), name)


@contextmanager
def _from_table(path: Path, name: str, options: TagOptions) -> Iterator[_Opened]:
    table_options = TableOptions(encoding=options.encoding)
    with open_table(path, name, table_options, labelled=False) as table:
        blocks = text_blocks(table, *lay_out(table, table_options, None), _TEXTS_AT_ONCE)
        examples = Examples(name, table.unit)
        yield _from_records(_as_records(blocks), examples, False), examples


def _as_records(blocks: Iterable[tuple[Examples, Any]]) -> Iterator[tuple[int, Any]]:
    for texts, _ in blocks:
        if texts.are_pairs:
            raise InputError(
                f"{texts.source} has pairs of texts, but a tagger takes one text in each row."
            )
        for number, text in zip(texts.positions, texts.inputs, strict=True):
            yield cast(int, number), {"text": text}


@contextmanager
def _from_file(path: Path, name: str, options: TagOptions, labelled: bool) -> Iterator[_Opened]:
    examples = Examples(name)
    with open_bytes(path) as stream:
        text = decode(stream, name, options.encoding)
        if is_json(text, name):
            sentences = _from_records(json_records(text, name), examples, labelled)
        else:
            if not labelled and path.suffix.lower() == ".csv" and "," in text.readline(10_000):
                warn(
                    f"{name} is read line by line, commas included. If it is a table, give it a "
                    "header that calls the column to tag 'text'."
                )
            in_lines = sentences_in_lines(text, name, options, labelled=labelled)
            sentences = ((words[0][0], words) for words in in_lines)
        yield sentences, examples


def _collect(
    sentences: Iterable[_Sentence], examples: Examples, size: int | None, labelled: bool
) -> Iterator[Examples]:
    untagged, num_sentences, num_words = Tally(), 0, 0
    spellings: dict[str, str] = {}  # so that a word's occurrences share one string
    for start, sentence in progress(sentences, f"Reading {examples.source}", " sentences"):
        if len(examples.inputs) == size:
            yield examples
            examples = replace(examples, inputs=[], labels=[], positions=[], word_positions=[])
            spellings.clear()
        num_sentences, num_words = num_sentences + 1, num_words + len(sentence)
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
                    untagged.extend([number])
        examples.inputs.append(words)
        examples.positions.append(start)
        examples.word_positions.append(array("I", [word[0] for word in sentence]))
        if labelled:
            examples.labels.append(tags)
    if not num_words:
        raise InputError(f"{examples.source} is empty. It should hold one word and tag a line.")
    if untagged:
        warn(
            f"{examples.source} has {counted(len(untagged), 'word')} with no tag "
            f"({examples.at(untagged)}). The model sees such words, but is not scored on them."
        )
    examples.report_case_variants()
    found = f"{counted(num_sentences, 'sentence')}, {counted(num_words, 'word')}"
    tags_read = f", {counted(len(examples.classes), 'tag')}" if labelled else ""
    inform(f"{examples.source}: {found}{tags_read}.")
    yield examples


def _from_records(
    records: Iterable[tuple[int, Any]], examples: Examples, labelled: bool
) -> Iterator[_Sentence]:
    for number, record in records:
        fields = {fold(k): v for k, v in record.items()} if isinstance(record, Mapping) else {}
        words: Any = next((fields[key] for key in _WORD_FIELDS if key in fields), None)
        tags: Any = next((fields[key] for key in _TAG_FIELDS if key in fields), None)
        if isinstance(words, str) and not labelled:
            words = split_words(words)
        where = f"{examples.source}, {examples.unit} {number}"
        if not is_list(words) or (labelled and not is_list(tags)):
            raise InputError(
                f"{where}: found {shown(record, 80)}, but a sentence needs a list of 'tokens'"
                + (" and a list of 'tags'." if labelled else "")
            )
        if labelled and len(words) != len(tags):
            raise InputError(
                f"{where}: there are {len(words)} words and {len(tags)} tags. Give each word one."
            )
        yield number, list(zip(repeat(number), words, tags if labelled else repeat(None)))


def is_table_of_texts(path: Path, encoding: str | None) -> bool:
    """Say whether a file is named as a table, and has a named column of whole texts."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & _BINARY or not suffixes & _DELIMITED:
        return bool(suffixes & _BINARY)
    options = TableOptions(encoding=encoding)
    try:
        with silence(), open_table(path, str(path), options, labelled=False) as table:
            layout, _ = lay_out(table, options, None)
    except InputError:  # the reader of lines judges it
        return False
    has_words = any(fold(column.name) in _ONE_WORD for column in layout.columns)
    spaced = fmean([" " in value for value in layout.text.values] or [0])
    return layout.header is not None and not has_words and spaced >= 0.5
