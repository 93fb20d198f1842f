import gzip
import logging
from pathlib import Path

import pytest

from lightning_ext.text import Tokenizer
from lightning_ext.text._vectors import read_word_vectors

TOKENIZER = Tokenizer.train(["the café cat 7"] * 9, max_length=9)
PLAIN = "The 9 9\nthe 0.5 -1e-2\n. . . 3 3\nCafé 1 2\n7 7.0 7.5\n"


def read(content, name="vectors.txt"):
    Path(name).write_bytes(content)
    words = {index: word for word, index in TOKENIZER.words().items()}
    return {words[i]: vector.tolist() for i, vector in read_word_vectors(name, TOKENIZER).items()}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (PLAIN.encode(), "glove.txt"),
        (f"5 2\n{PLAIN}".replace("\n", " \n").encode(), "fasttext.vec"),
        (f"5 2\n{PLAIN}\n".replace("\n", "\r\n").encode("utf-8-sig"), "windows.txt"),
        (PLAIN.replace("\n", "\r").encode(), "old-mac.txt"),
        (PLAIN.encode("cp1252"), "not-utf-8.txt"),
        (PLAIN.replace(" ", "\t").encode(), "tabs.tsv"),
        (gzip.compress(PLAIN.encode(), mtime=0), "packed.txt.gz"),
        (f"new york 1 1\n{PLAIN}".encode(), "spaces-first.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_gives_the_vocabularys_rows_and_reports_coverage(content, name, caplog):
    with caplog.at_level(logging.INFO):
        vectors = read(content, name)
    assert vectors == {"the": [0.5, pytest.approx(-0.01)], "café": [1, 2], "7": [7, 7.5]}
    assert "covers 3 of" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"the 1 2\ndog 1\n", "line 2: expected a word and 2 numbers"),
        (b"the 1 2\ndog 0.1 2 3\n", "line 2: expected a word and 2 numbers"),
        (b"the 1 2\n\ndog 1 nan\n", "line 3"),
        (b"the 1 2\ncat 1 2..\n", "line 2: a value is not a number"),
        (b"3 2\nthe 1 2\n", "cut short"),
        (b"2 2\nthe \x00\x80\x3f\x00\x11\n", "Only text files"),
        (b"zebra 1 2\n", "none of the vocabulary"),
        (b"", "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_missing_file_is_named():
    with pytest.raises(ValueError, match=r"nowhere\.txt cannot be read"):
        read_word_vectors("nowhere.txt", TOKENIZER)
