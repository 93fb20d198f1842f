import codecs
from pathlib import Path

import pandas as pd
import pytest

from lightning_ext._utils.errors import InputError
from lightning_ext.cli._tables import writing_table
from lightning_ext.data import read_labelled_texts


def write(path, *columns):
    with writing_table(Path(path), ["text", "label", "probability"]) as add:
        add(zip(*columns, strict=True))


def read(path):
    return pd.read_csv(path, dtype={"text": str, "label": str}, keep_default_na=False)


def test_each_text_has_one_row_and_accents_survive_excel():
    texts = ["café, s'il vous plaît", "", 'two\n"lines"', "NA"]
    write("new/out.csv", texts, ["a", "é", "a", "-1"], [0.5, 0.25, 1, 0.123457])
    assert Path("new/out.csv").read_bytes().startswith(codecs.BOM_UTF8 + b"text,label,probability")
    assert read("new/out.csv").to_dict("list") == {
        "text": texts,
        "label": ["a", "é", "a", "-1"],
        "probability": [0.5, 0.25, 1, 0.123457],
    }


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-so bad", "@ana", " =1", "\t1"])
def test_what_a_spreadsheet_would_run_stays_text(text):
    write("out.csv", [text], [text], [1.0])
    assert read("out.csv").iloc[0].tolist() == [f"'{text}", f"'{text}", 1.0]


@pytest.mark.parametrize(
    ("name", "reader"),
    [("a.tsv", pd.read_table), ("a.json", pd.read_json), ("a.XLSX", pd.read_excel)],
)
def test_the_suffix_names_the_format(name, reader):
    columns = {"text": ["café", 'a\t"b"\nc'], "label": ["a", "é"], "probability": [0.5, 0.25]}
    write(name, *columns.values())
    assert reader(name).to_dict("list") == columns


def test_a_workbook_holds_a_formula_or_a_control_character_as_text():
    write("out.xlsx", ["=1+1", "a\x07b"], ["a", "b"], [1.0, 1.0])
    assert read_labelled_texts("out.xlsx") == [("=1+1", "a"), ("a\x07b", "b")]


def test_a_failed_write_leaves_the_earlier_file_whole():
    write("out.csv", ["old"], ["a"], [1.0])
    with pytest.raises(ValueError, match="shorter"):
        write("out.csv", ["new", "newer"], ["a"], [1.0])
    assert read("out.csv").text.tolist() == ["old"]
    assert [path.name for path in Path().iterdir()] == ["out.csv"]


def test_a_path_that_cannot_be_written_is_named():
    Path("taken").mkdir()
    with pytest.raises(InputError, match="taken cannot be written"):
        write("taken", ["a"], ["b"], [1.0])
