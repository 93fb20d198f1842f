"""Word vectors from GloVe, word2vec and fastText text files."""

import gzip
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_ext._utils.errors import InputError
from lightning_ext.text._tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_HEADER = re.compile(rb"(\d+) (\d+)")
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NUMBER_BYTES = b"0123456789.+-eE"
_MAX_LINE_BYTES = 1 << 20


def read_word_vectors(
    path: str | os.PathLike[str], tokenizer: Tokenizer
) -> dict[int, NDArray[np.float32]]:
    """Return the vectors of the tokenizer's words by token id, reading one line at a time.

    A word in the vocabulary's own spelling wins over an earlier one that differs in case.
    """
    ids = tokenizer.words()
    vectors: dict[int, NDArray[np.float32]] = {}
    exact = set()
    for number, word, values in _rows(Path(path)):
        index = ids.get(word, ids.get(tokenizer.normalise(word)))
        if index is None or index in exact or (index in vectors and word not in ids):
            continue
        try:
            vectors[index] = np.array([float(value) for value in values], np.float32)
        except ValueError:
            raise InputError(f"{path}, line {number}: a value is not a number.") from None
        if word in ids:
            exact.add(index)
    if not vectors:
        raise InputError(f"{path} holds none of the vocabulary's {len(ids):,} words.")
    _log.info(
        f"{path} covers {len(vectors):,} of the vocabulary's {len(ids):,} words "
        f"({len(vectors) / len(ids):.1%}). The other tokens start at random. With "
        "min_frequency=1 in the DataModule, rare words get their vectors too."
    )
    return vectors


def _rows(path: Path) -> Iterator[tuple[int, str, list[bytes]]]:
    width, promised, count = 0, 0, 0
    for number, line in _lines(path):
        if not width and (header := _HEADER.fullmatch(line)):
            promised, width = map(int, header.groups())
            continue
        width = width or _trailing_numbers(line)
        word, *values = line.rsplit(b" ", width)
        # A word may hold spaces, but if it ends in a decimal, that is one value too many.
        too_many = b" " in word and re.search(rb" [-+]?\d*\.\d+(e[-+]?\d+)?$", word)
        stray = b"".join(values).translate(None, _NUMBER_BYTES)
        if not width or len(values) != width or too_many or stray:
            raise InputError(
                f"{path}, line {number}: expected a word and {width or 'some'} numbers, but found "
                f"{_decode(line[:60])!r}, with {_trailing_numbers(line)}. Only text files are read."
            )
        count += 1
        yield number, _decode(word), values
    if not count:
        raise InputError(f"{path} is empty.")
    if count < promised:
        raise InputError(
            f"{path} is cut short: its header promises {promised:,} rows, not {count:,}."
        )


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        # Latin-1 keeps the bytes as they are, and text mode knows every line ending.
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding="latin-1") as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), ""), 1):
                line = text.encode("latin-1")
                line = line.removeprefix(b"\xef\xbb\xbf") if number == 1 else line
                if line := line.rstrip().replace(b"\t", b" "):
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"The word vectors in {path} cannot be read: {error}") from error


def _trailing_numbers(line: bytes) -> int:
    fields = line.split(b" ")[:0:-1]
    return next((i for i, field in enumerate(fields) if not _NUMBER.fullmatch(field)), len(fields))


def _decode(word: bytes) -> str:
    try:
        return word.decode()
    except UnicodeDecodeError:
        return word.decode("cp1252", errors="replace")
