"""A file saved in any usual way gives the rows that a clean one does."""

import bz2
import codecs
import csv
import json
import logging
import lzma
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from lightning_ext.data import read_labelled_texts
from lightning_ext.data.formats import _files
from tests.data.support import (
    HEADER,
    ROWS,
    delimited,
    json_lines,
    records,
    save,
    save_csv,
    save_parquet,
    save_workbook,
    texts_to_predict,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = delimited([HEADER, *ROWS])
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))


def zipped(rows):
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", delimited([HEADER, *rows]))
    return "data.zip"


def written_by_r(separator, row_names=True):
    rows = [HEADER, *((str(i),) * row_names + row for i, row in enumerate(ROWS, 1))]
    quoted = (('"' + cell.replace('"', '\\"') + '"' for cell in row) for row in rows)
    return "".join(separator.join(row) + "\n" for row in quoted)


FORMATS = {
    "csv": lambda rows: save_csv([HEADER, *rows]),
    "tsv": lambda rows: save(delimited([HEADER, *rows], "\t"), "data.tsv"),
    "semicolons": lambda rows: save(delimited([HEADER, *rows], ";", "\r\n")),
    "all quoted": lambda rows: save(delimited([HEADER, *rows], quoting=csv.QUOTE_ALL)),
    "utf-8 with a mark": lambda rows: save(delimited([HEADER, *rows]), encoding="utf-8-sig"),
    "utf-16": lambda rows: save(delimited([HEADER, *rows], "\t", "\r\n"), "data.txt", "utf-16"),
    "gzip": lambda rows: save(delimited([HEADER, *rows]), "data.csv.gz"),
    "bzip2": lambda rows: save(bz2.compress(delimited([HEADER, *rows]).encode()), "data.csv.bz2"),
    "xz": lambda rows: save(lzma.compress(delimited([HEADER, *rows]).encode()), "data.csv.xz"),
    "zip": zipped,
    "json lines": lambda rows: save(json_lines(records(rows)), "data.jsonl"),
    "gzipped json lines": lambda rows: save(json_lines(records(rows)), "data.jsonl.gz"),
    "json array": lambda rows: save(json.dumps(records(rows), indent=2), "data.json"),
    "xlsx": lambda rows: save_workbook(Sheet=[HEADER, *rows]),
    "parquet": save_parquet,
    "pairs": list,
    "dictionaries": records,
    "data frame": lambda rows: pd.DataFrame(rows, columns=HEADER),
}

FORMS = {
    "utf-16-le with no mark": CLEAN.encode("utf-16-le"),
    "utf-16-be with no mark": CLEAN.encode("utf-16-be"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "padded with zeros": CLEAN.replace(",neg", "\0,neg") + "\0" * 100,
    "bars": delimited([HEADER, *ROWS], "|"),
    "sep= line": "sep=;\n" + delimited([HEADER, *ROWS], ";"),
    "unusual sep= line": "sep=~\n" + delimited([HEADER, *ROWS], "~"),
    "title": "Reviews, spring; final\n\n" + CLEAN,
    "title with delimiters": "Reviews,\nExported by,Ana\n,\n" + CLEAN,
    "title and unusual names": "Reviews\n\n" + delimited([("Meinung", "Urteil"), *ROWS]),
    "empty rows": "\n\n" + delimited([HEADER, (), *ROWS[:3], ("", ""), (" ",), *ROWS[3:], ()]),
    "stray columns": delimited([("", *HEADER, "", ""), *(("", *row, "", "x") for row in ROWS)]),
    "notes past the header": delimited(
        [HEADER, (*ROWS[0], "check"), (*ROWS[1], "", "x"), *ROWS[2:]]
    ),
    "title that is a usual name": "Review\n\n" + delimited([("Meinung", "Urteil"), *ROWS]),
    "trailing delimiters": delimited([HEADER, *((*row, "") for row in ROWS)]),
    "pandas index": pd.DataFrame(ROWS, columns=["Meinung", "Urteil"]).to_csv(),
    "pandas default names": pd.DataFrame(ROWS).to_csv(index=False),
    "no header": delimited(ROWS),
    "no header, semicolons": delimited(ROWS, ";"),
    "no header, label first": delimited(row[::-1] for row in ROWS),
    "no header, ids": delimited((f"r{i}", *row) for i, row in enumerate(ROWS)),
    "a column named as a label": delimited(
        [("Meinung", "n", "POS"), *((text, at, label) for at, (text, label) in enumerate(ROWS))]
    ),
    "label first": delimited(row[::-1] for row in [HEADER, *ROWS]),
    "case and spaces": delimited([(" TEXT ", "Label "), *ROWS]),
    "other usual names": delimited([("Review", "Sentiment"), *ROWS]),
    "more columns": delimited([("id", *HEADER, "day"), *((7, *row, "2020-01-02") for row in ROWS)]),
    "a column of notes": delimited(
        [("Meinung", "label", "Comment"), (*ROWS[0], "check"), *ROWS[1:]]
    ),
    "spaces around cells": "".join(
        '"{}" , {} \n'.format(text.replace('"', '""').replace("\n", " "), label)
        for text, label in [HEADER, *ROWS[:2]]
    )
    + delimited(ROWS[2:]),
    "two files joined": delimited([HEADER, *ROWS[:3]]) + "\ufeff" + delimited([HEADER, *ROWS[3:]]),
    "header sorted into the rows": delimited([*ROWS[:4], HEADER, *ROWS[4:]]),
    "json lines named .csv": json_lines(records(ROWS)),
    "json in a wrapper": json.dumps({"version": 1, "data": records(ROWS)}),
    "json by column": pd.DataFrame(ROWS, columns=HEADER).to_json(),
    "json by column, in two orders": json.dumps(
        {"text": dict(enumerate(TEXTS)), "label": dict(reversed([*enumerate(LABELS)]))}
    ),
    "json by id": pd.DataFrame(ROWS, columns=HEADER).to_json(orient="index"),
    "R's write.table": written_by_r(" "),
    "R's write.table with tabs": written_by_r("\t"),
    "R's write.table with no row names": written_by_r(" ", row_names=False),
    "no name above the index": pd.DataFrame(ROWS, columns=HEADER).to_csv(index_label=False),
    "an id, and a note on every row": delimited(
        [("id", *HEADER), *((i, *row, "seen") for i, row in enumerate(ROWS))]
    ),
    "json rows as arrays": json.dumps([HEADER, *ROWS]),
    "labelling tool": json_lines({"id": 1, "data": {"text": t}, "label": [k]} for t, k in ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows(form):
    assert read_labelled_texts(save(FORMS[form])) == ROWS


@pytest.mark.parametrize(
    "source",
    [
        (TEXTS, LABELS),
        (tuple(TEXTS), tuple(LABELS)),
        (pd.Series(TEXTS), np.array(LABELS)),
        {"Label": LABELS, "Text": TEXTS},
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS, columns=HEADER).to_dict(),
        [list(row) for row in ROWS],
    ],
)
def test_rows_can_be_given_in_python(source):
    assert read_labelled_texts(source) == ROWS


def tidy(alphabet):
    return st.text(alphabet, min_size=1, max_size=30).map(str.strip).filter(bool)


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(
        st.tuples(
            tidy("ab1 ,;\t|\"'\\\n=#{}[]é€я文😀"),
            st.sampled_from(["pos", "None", "7", "a, b", 'say "x"', "größe", "肯"]),
        ),
        min_size=1,
        max_size=8,
    )
)
def test_what_is_written_in_any_format_reads_back_equal(form, rows):
    assert read_labelled_texts(FORMATS[form](rows), quotes=True) == rows


@pytest.mark.parametrize("form", FORMATS)
def test_a_marker_of_a_missing_value_is_no_label_but_stays_a_text(form):
    rows = [("NA", "None"), ("null", "a"), ("#N/A", "None"), ("nan", "a")]
    marked = [("some text", marker) for marker in ("#N/A", "NULL", "N/A", "NaN", "#DIV/0!")]
    with pytest.warns(UserWarning, match="left out 5 rows with no label"):
        assert read_labelled_texts(FORMATS[form](rows + marked)) == rows


def test_one_number_in_any_spelling_is_one_class():
    labels = [1, 1.0, "1.000e+00", "1.0", " 1 ", "1,0", 2.5, "01", "1.000"]
    rows = [HEADER, *(("some text", label) for label in labels)]
    for path in save_csv(rows), save_workbook(Sheet=rows):
        assert [label for _, label in read_labelled_texts(path)] == ["1"] * 6 + [
            "2.5",
            "01",
            "1.000",
        ]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ('"Jaws" is a fine film,pos', '"Jaws" is a fine film'),
        ('a 5" screen,pos', 'a 5" screen'),
        (r'"he said \"hi, you\"",pos', 'he said "hi, you"'),
    ],
)
def test_quotes_that_are_part_of_a_text_are_kept(line, text):
    assert read_labelled_texts(save(f"text,label\n{line}\nok,neg\n"))[0] == (text, "pos")


def test_quotes_can_be_declared_part_of_the_texts():
    path = save('text\tlabel\n" So good\tpos\n\n"bad"\tneg\n')
    assert read_labelled_texts(path, quotes=False) == [('" So good', "pos"), ('"bad"', "neg")]


def test_json_records_are_whole_across_the_readers_buffer():
    rows = [(f"{'é' * (i % 50)}text {i}", str(i % 3)) for i in range(4000)] + [("x" * 300_000, "1")]
    assert read_labelled_texts(save(json.dumps(records(rows)), "data.json")) == rows


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_line_ending_is_whole_across_the_readers_blocks(ending, monkeypatch):
    for size in range(1, 6):
        monkeypatch.setattr(_files, "_BLOCK", size)
        assert read_labelled_texts(save(CLEAN.replace("\n", ending))) == ROWS


def test_a_windows_character_late_in_a_large_file_is_found():
    rows = [("plain text." * 100, "a")] * 1200 + [("café", "b")]
    assert read_labelled_texts(save(delimited([HEADER, *rows]), encoding="cp1252")) == rows


def test_the_sheet_with_the_examples_is_found():
    table = [("Reviews",), (), (None, *HEADER), *((None, *row) for row in ROWS)]
    path = save_workbook(Notes=[("Read me",), ("Made in May",)], Empty=[], Data=table)
    assert read_labelled_texts(path) == ROWS


def test_the_columns_that_were_chosen_are_printed(caplog):
    with caplog.at_level(logging.INFO, "lightning_ext"):
        rows = [
            ("id", "Review", "Stars"),
            *((i, *row) for i, row in enumerate([*ROWS, ("Hm", "")])),
        ]
        with pytest.warns(UserWarning, match="left out"):
            read_labelled_texts(save("Title\n" + delimited(rows, ";")))
    assert caplog.messages == [
        "data.csv (utf-8, semicolons, header on line 2): 6 rows, text from 'Review', "
        "label from 'Stars' (2 classes), left out 1 row with no label. Not used: 'id'."
    ]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nWell, fine\nYes, no\n", ["Well, fine", "Yes, no"]),
        ("Well, it is fine\nYes, I think so\n", ["Well, it is fine", "Yes, I think so"]),
        ('text\n"Well, fine"\n"two\nlines"\n', ["Well, fine", "two\nlines"]),
        ("id,Tweet\n1,good day\n2,bad day\n", ["good day", "bad day"]),
        ("1,a good day\n2,a bad day\n", ["a good day", "a bad day"]),
        ("text,label\ngood,\n\nbad,neg\n,\n", ["good", "bad"]),
        ('{"text": "good"}\n{"text": "bad"}\n', ["good", "bad"]),
    ],
)
def test_a_file_to_classify_needs_no_labels(content, texts):
    assert texts_to_predict(save(content)) == texts


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ("text\none\n\nthree\n\n", ["one", "", "three"]),
        ('text\none\n""\n', ["one", ""]),
        ("id,text\n1,\n2,two\n,\n4,\n", ["", "two", "", ""]),
        ('{"text": "one"}\n{"text": null}\n{}\n', ["one", "", ""]),
        ([None, "two", float("nan")], ["", "two", ""]),
    ],
)
def test_rows_to_classify_keep_their_place_without_a_text(source, texts):
    with pytest.warns(UserWarning, match=f"{texts.count('')} rows? with no text"):
        assert texts_to_predict(save(source) if isinstance(source, str) else source) == texts
