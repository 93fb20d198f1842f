"""Labelled texts that are no table: a label on each line, folders, and Hugging Face data sets."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_ext._utils.errors import InputError
from lightning_ext.data import TextClassificationData, TokenClassificationData, read_labelled_texts
from lightning_ext.text import DataSpec
from tests.data.support import ROWS, Keeper, numbered_rows, save, texts_to_predict
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:lightning_ext")

ONE_LINE_ROWS = [(text.replace("\n", " "), label) for text, label in ROWS]


@pytest.mark.parametrize("header", ["", "Label Text\n"])
@pytest.mark.parametrize("line", ["{1} {0}\n", "{1}  {0} \r\n\r\n", "__label__{1} {0}\n"])
def test_a_line_may_be_a_label_a_space_and_the_text(header, line):
    content = header + "".join(line.format(*row) for row in ONE_LINE_ROWS)
    assert read_labelled_texts(save(content, "data.txt")) == ONE_LINE_ROWS


def test_commas_in_every_text_do_not_split_a_line_after_its_label():
    rows = [(f"film {i} , and a cast of {i}", str(i % 2)) for i in range(6)]
    assert read_labelled_texts(save("".join(f"{k} {text}\n" for text, k in rows))) == rows


def test_the_first_words_of_sentences_are_not_taken_for_labels_unasked():
    path = save("What is it\nWho is he\nWhat was that\nWho was she\n")
    with pytest.raises(InputError, match="set delimiter, which may be space"):
        read_labelled_texts(path)
    path = save("i think i can\nit is what it is\ni like it\nit works\n")
    with pytest.raises(InputError, match=r"first word could be its label \(i, it\)"):
        read_labelled_texts(path)
    assert read_labelled_texts(path, delimiter="space")[0] == ("think i can", "i")


def test_a_second_label_does_not_become_part_of_the_text():
    with pytest.raises(InputError, match=r"line 2: .* has several labels"):
        read_labelled_texts(save("__label__a good\n__label__a __label__b bad\n"))


def folder(files):
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        save(text, f"data/{name}")
    return "data"


def test_a_folder_for_each_class_gives_a_row_for_each_file():
    files = {
        "neg/1.txt": "Too slow,\r\nreally\r\n",
        "neg/old/2": '"Bad',
        "pos/1.txt": "café".encode("utf-16"),
    }
    path = folder(files | {".git/HEAD": "x", "pos/.DS_Store": b"\0\1", "pos/Thumbs.db": b"\0\1"})
    Path("data/pos/again").symlink_to("..")
    rows = [("Too slow,\nreally", "neg"), ('"Bad', "neg"), ("café", "pos")]
    assert read_labelled_texts(path) == rows
    assert texts_to_predict(path) == [text for text, _ in rows]
    assert texts_to_predict("data/neg") == [text for text, _ in rows[:2]]
    data = TextClassificationData(path, val_fraction=0)
    data.setup("fit")
    assert data._examples("train").positions == list(files)


def test_files_that_give_no_row_are_named():
    with pytest.warns(UserWarning, match="left out") as caught:
        read_labelled_texts(folder({"README": "Hi", "a/1.txt": "good", "b/1.txt": "\n"}))
    assert [str(warning.message) for warning in caught] == [
        "data: left out 1 file in no class's folder (README).",
        "data: left out 1 row with no text (file b/1.txt).",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.txt": "good"}, "no folder of texts for each class"),
        ({"train/a/1.txt": "good", "test/a/1.txt": "bad"}, "folder of splits.*such as data.train"),
        ({"a/rows.csv": "good,a"}, "holds a/rows.csv. To read a table, name its file"),
        ({"a/1.txt": "good", "b/1.pdf": b"%PDF-1"}, "1.pdf is a PDF"),
    ],
)
def test_a_folder_of_something_else_is_refused(files, message):
    with pytest.raises(InputError, match=message):
        read_labelled_texts(folder(files))


class Dataset(list):
    """What a Hugging Face ``Dataset`` shows: records, and the ``features`` of their fields."""

    def __init__(self, records, **features):
        super().__init__(records)
        self.features = features


def dataset(rows, names):
    records = ({"text": text, "label": label} for text, label in rows)
    return Dataset(records, text=SimpleNamespace(), label=SimpleNamespace(names=names))


NUMBERED = [(text, "abc".index(label)) for text, label in numbered_rows(30)]


def test_a_data_set_keeps_its_class_names_and_their_order_and_minus_one_is_no_label():
    names = ["world", "sport", "money"]
    with pytest.warns(UserWarning, match=r"1 row with no label \(position 1\)"):
        rows = read_labelled_texts(dataset([("a", 2), ("b", -1), ("c", 0)], names))
    assert rows == [("a", "money"), ("c", "world")]
    model, data = Keeper(), TextClassificationData(dataset(NUMBERED, names), [("a", 2), ("b", 0)])
    quiet_trainer().fit(model, data)
    assert (model.spec.labels, model.targets("val")) == (tuple(names), [2, 0])


def test_a_data_set_keeps_its_tag_names():
    tags = SimpleNamespace(feature=SimpleNamespace(names=["O", "B-per"]))
    sentences = Dataset([{"tokens": ["Ana", "sings"], "ner_tags": [1, 0]}] * 4, ner_tags=tags)
    data = TokenClassificationData(sentences, val_fraction=0)
    assert data._examples("train").labels == [["B-per", "O"]] * 4
    assert data.complete_spec(DataSpec()).labels == ("O", "B-per")


@pytest.mark.parametrize("names", [["world", "sport", "money"], ["1", "2", "3"]])
def test_a_checkpoint_that_knows_the_classes_by_number_keeps_its_targets_and_split(names):
    trained, trainer = Keeper(), quiet_trainer()
    trainer.fit(trained, TextClassificationData(NUMBERED, val_fraction=0.3))
    trainer.save_checkpoint("model.ckpt")
    model, data = Keeper(trained.spec), TextClassificationData(dataset(NUMBERED, names))
    quiet_trainer().validate(model, data, ckpt_path="model.ckpt", verbose=False)
    assert (model.rows("val"), model.targets("val")) == (
        trained.rows("val"),
        trained.targets("val"),
    )
