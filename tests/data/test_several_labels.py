import json
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_ext import FeatureSequenceData, InputError, TextClassificationData
from lightning_ext.data import read_labelled_texts
from lightning_ext.text import DataSpec
from tests.data.support import delimited, json_lines, read_as, save, save_csv, table_of

NAMES = ("calm", "joy", "pride")
TEXTS = ["what a fine day", "so proud and glad", "nothing to say here", "all is quiet now"]
SETS = [["joy"], ["joy", "pride"], [], ["calm"]]
MATRIX = [[0, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]]


def in_cells(spell):
    return save_csv([("text", "labels"), *zip(TEXTS, map(spell, SETS), strict=True)])


def in_columns(names=NAMES, matrix=MATRIX, name="data.csv"):
    return save_csv(
        [("text", *names), *((t, *r) for t, r in zip(TEXTS, matrix, strict=True))], name
    )


FORMS = {
    "commas": lambda: in_cells(", ".join),
    "semicolons": lambda: in_cells(";".join),
    "bars": lambda: in_cells("|".join),
    "JSON in a cell": lambda: in_cells(json.dumps),
    "Python in a cell": lambda: in_cells(repr),
    "NumPy in a cell": lambda: in_cells(lambda names: str(np.array(names))),
    "JSON": lambda: save(
        json_lines({"text": t, "labels": s} for t, s in zip(TEXTS, SETS, strict=True)), "a.jsonl"
    ),
    "columns": in_columns,
    "words in columns": lambda: in_columns(matrix=np.where(MATRIX, "Yes", "FALSE").tolist()),
    "ones and blanks": lambda: in_columns(matrix=np.where(MATRIX, "1", "").tolist()),
    "ticks": lambda: in_columns(matrix=np.where(MATRIX, "x", "").tolist()),
    "other case": lambda: in_cells(lambda names: "|".join(names).replace("joy|", "Joy|joy|")),
    "floats in columns": lambda: in_columns(matrix=np.array(MATRIX, float).tolist()),
    "lists": lambda: (TEXTS, SETS),
    "sets": lambda: list(zip(TEXTS, map(set, SETS), strict=True)),
    "a DataFrame of labels": lambda: (TEXTS, pd.DataFrame(MATRIX, columns=NAMES)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_matrix(form):
    assert read_as("multilabel", FORMS[form]()) == (NAMES, MATRIX)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("commas", {"label_separator": ","}),
        ("bars", {"task": "multilabel"}),
        ("columns", {"label_column": list(NAMES)}),
        ("columns", {"label_column": "*[mye]"}),
        ("JSON", {}),
        ("sets", {}),
    ],
)
def test_without_a_model_the_options_or_the_rows_decide(form, options):
    assert read_as(None, FORMS[form](), **options) == (NAMES, MATRIX)


@pytest.mark.parametrize("matrix", [list, np.array, torch.tensor])
def test_a_matrix_has_numbered_labels_for_texts_and_features(matrix):
    assert read_as(None, (TEXTS, matrix(MATRIX))) == (("0", "1", "2"), MATRIX)
    rows = [np.ones((3, 2))] * 4, matrix(MATRIX)
    assert table_of(FeatureSequenceData(rows, test=rows, val_fraction=0))[1] == MATRIX


def test_fasttext_lines_may_have_several_labels():
    name = save("__label__a __label__b one, two\n__label__b three four\n__label__c five\n", "f.txt")
    assert read_as(None, name) == (("a", "b", "c"), [[1, 1, 0], [0, 1, 0], [0, 0, 1]])


def test_a_datasets_list_of_class_labels_keeps_their_names_and_order():
    class Dataset(list):
        features = {"labels": SimpleNamespace(feature=SimpleNamespace(names=["z", "y", "x"]))}  # noqa: RUF012

    rows = Dataset({"text": t, "labels": s} for t, s in [("a", [0, 1]), ("b", [2]), ("c", [])])
    assert read_as(None, rows) == (("z", "y", "x"), [[1, 1, 0], [0, 0, 1], [0, 0, 0]])


def test_label_numbers_are_not_taken_for_a_decimal_in_a_file_with_no_header():
    rows = zip(TEXTS * 2, ["4,0", "10", "0", "4"] * 2, (f"e{i}x" for i in range(8)), strict=True)
    labels, matrix = read_as("multilabel", save(delimited(rows, "\t"), "a.tsv"))
    assert (labels, matrix[:2]) == (("0", "4", "10"), [[1, 1, 0], [0, 0, 1]])


def test_a_separator_within_a_name_is_kept_also_where_no_row_has_several():
    rows = [("a", "Arts, Culture|Sport"), ("b", "Sport|Arts, Culture"), ("c", "Sport")]
    data = TextClassificationData(rows, [("d", "Arts, Culture")], task="multilabel")
    assert table_of(data, "val") == (("Arts, Culture", "Sport"), [[1, 0]])


def test_a_space_separates_labels_where_that_leaves_fewer_but_a_last_plus_does_not():
    for cells, labels in (["a b", "b c", "a c", "a"], "abc"), (["A", "A+", "B", "B+"], None):
        found = read_as("multilabel", list(zip(TEXTS, cells, strict=True)))[0]
        assert found == tuple(labels or cells)


def test_a_separator_that_first_appears_late_is_found():
    assert read_as("multilabel", [("a", "x")] * 1200 + [("b", "x;y")])[0] == ("x", "y")


@pytest.mark.parametrize("seed", range(5))
def test_columns_with_gaps_come_back_by_name_in_any_order(seed):
    rng = random.Random(seed)
    names = [f"NR-{index}" for index in range(rng.randint(2, 30))]
    matrix = [[rng.choice([0, 0, 1, None]) for _ in names] for _ in range(40)]
    spellings = {0: ["0", "0.0", "no"], 1: ["1", "1.0", "True"], None: ["", "NA", "nan"]}

    def written(name, order):
        rows = [
            [*(rng.choice(spellings[row[at]]) for at in order), f"M{i}", f"CC(=O)Oc{i}ccccc1"]
            for i, row in enumerate(matrix)
        ]
        header = [*(names[at] for at in order), "mol_id", "smiles"]
        return save(delimited([header, *rows], rng.choice(",;\t")), name)

    order = range(len(names))
    files = written("a.csv", order), None, written("b.csv", rng.sample(order, len(names)))
    for options in {"label_column": "NR-*"}, {}:
        data = TextClassificationData(*files, task="multilabel", batch_size=7, **options)
        assert table_of(data) == (tuple(names), matrix)


def test_a_column_that_a_test_file_lacks_is_unknown_and_a_new_one_is_refused():
    fewer = in_columns(NAMES[1:], [row[1:] for row in MATRIX], "b.csv")
    data = TextClassificationData(in_columns(), fewer, task="multilabel")
    with pytest.warns(UserWarning, match="no column for 'calm'"):
        assert table_of(data, "val")[1] == [[None, *row[1:]] for row in MATRIX]
    with pytest.raises(InputError, match="never seen in training: 'calm'"):
        TextClassificationData(fewer, "data.csv", label_column="*").val_dataloader()


def test_a_cell_that_is_not_a_flag_is_refused_with_its_line_and_column():
    name = in_columns(matrix=[*MATRIX[:3], [0, 2.5, 0]])
    with pytest.raises(InputError, match=r"line 5: in 'joy', '2.5' is not 0, 1.*SequenceRegressor"):
        read_as(None, name, label_column=list(NAMES))
    with pytest.raises(InputError, match="line 5: in 'joy'"):
        read_as("multilabel", name)


def test_blanks_that_could_be_zeros_or_unknown_are_refused_until_the_option_says():
    name = in_columns(matrix=[[0, 1, ""], ["", 1, 1], [1, 0, ""], [1, 0, 1]])
    with pytest.raises(InputError, match=r"could mean 0, as 'pride'.*missing_labels"):
        read_as("multilabel", name)
    assert read_as("multilabel", name, missing_labels=[])[1][:2] == [[0, 1, 0], [0, 1, 1]]
    assert read_as("multilabel", name, missing_labels=[""])[1][:2] == [[0, 1, None], [None, 1, 1]]


def test_blanks_in_a_later_file_mean_what_they_did_in_training():
    train = in_columns(matrix=[[0, 1, 0], ["", 0, 1], [1, 0, 0], [1, 0, 1]])
    later = in_columns(matrix=[[1, "", 1]] * 3 + [["", 1, 1]], name="b.csv")
    data = TextClassificationData(train, later, task="multilabel")
    assert table_of(data, "val")[1][0] == [1, None, 1]


def test_one_column_of_ticks_is_two_classes():
    rows = [("text", "spam"), *zip(TEXTS, ["x", "", "X", ""], strict=True)]
    assert read_labelled_texts(save_csv(rows)) == list(zip(TEXTS, "1010", strict=True))


def test_two_label_columns_of_one_name_are_refused():
    with pytest.raises(InputError, match="several columns named 'joy'"):
        read_as("multilabel", in_columns(("calm", "joy", "joy")))


def test_the_split_keeps_rare_labels_in_proportion():
    rows = [(f"row {i}", ["common"] + [f"rare{i % 50}"] * (i % 50 < 5)) for i in range(500)]
    labels, matrix = table_of(TextClassificationData(rows, val_fraction=0.2), "val")
    assert dict(zip(labels, np.sum(matrix, 0), strict=True)) == {"common": 100} | {
        f"rare{i}": 2 for i in range(5)
    }


def test_thousands_of_labels_are_expanded_a_batch_at_a_time():
    data = TextClassificationData([("a", [f"l{i}", f"l{i + 1}"]) for i in range(3000)])
    data.complete_spec(DataSpec())
    tracemalloc.start()
    _, targets = next(iter(data.train_dataloader()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (targets.shape, targets.sum()) == ((32, 3001), 64)
    assert peak < 3000 * 3000 / 2


def test_the_label_columns_survive_as_plain_data():
    data = TextClassificationData(in_columns(), label_column=list(NAMES), val_fraction=0)
    data.setup("fit")
    restored = TextClassificationData("data.csv", "data.csv")
    restored.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert table_of(restored, "val") == (NAMES, MATRIX)
