"""A row's side of the validation split follows its content, so no trained row is scored."""

import json
import random

import numpy as np
import pytest

from lightning_ext import (
    FeatureSequenceData,
    InputError,
    TextClassificationData,
    TokenClassificationData,
)
from tests.data.support import numbered_rows, save, save_csv

ROWS = numbered_rows(120)


def sides(data):
    return [data._examples(split).inputs for split in ("train", "val")]


def restored(data, trained):
    data.load_state_dict(json.loads(json.dumps(trained.state_dict())))
    return data


def test_copies_in_any_case_or_spacing_fall_on_one_side():
    copies = [(text.upper().replace(" ", "\u00a0 "), "a") for text, _ in ROWS[::2]]
    train, val = (
        {" ".join(text.lower().split()) for text in side}
        for side in sides(TextClassificationData(ROWS * 2 + copies))
    )
    assert (len(train), len(val), train & val) == (108, 12, set())


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_the_order_of_the_file_plays_no_part(task):
    rows = [(text, index % 4) for index, (text, _) in enumerate(ROWS)]
    shuffled = random.Random(0).sample(rows, len(rows))
    first, second = (sides(TextClassificationData(each, task=task))[1] for each in (rows, shuffled))
    assert (len(first), sorted(first)) == (12, sorted(second))


def test_a_resumed_fit_keeps_each_rows_side_and_shares_out_new_rows():
    trained = TextClassificationData(ROWS[::2])
    train, val = sides(trained)
    later_train, later_val = sides(restored(TextClassificationData(ROWS), trained))
    assert set(train) < set(later_train)
    assert (set(val) < set(later_val), len(later_val)) == (True, 12)


def grouped_features(rows):
    arrays, labels = [np.full((2, 1), number) for number, *_ in rows], [row[1] for row in rows]
    np.savez("a.npz", features=arrays, labels=labels, who=[row[2] for row in rows])
    return "a.npz"


@pytest.mark.parametrize(
    ("cls", "source"),
    [
        (TextClassificationData, lambda rows: save_csv([("text", "mood", "who"), *rows])),
        (FeatureSequenceData, grouped_features),
        (
            FeatureSequenceData,
            lambda rows: [{"features": [n], "label": k, "who": who} for n, k, who in rows],
        ),
        (
            TokenClassificationData,
            lambda rows: [{"tokens": [n], "tags": [k], "who": who} for n, k, who in rows],
        ),
        (
            TokenClassificationData,
            lambda rows: save("word tag who\n" + "".join("{} {} {}\n\n".format(*r) for r in rows)),
        ),
        (
            TokenClassificationData,
            lambda rows: save_csv(
                [("word", "tag", "who", "sentence"), *((*r, r[0]) for r in rows)]
            ),
        ),
    ],
)
def test_a_group_stays_on_one_side(cls, source):
    rows = [(number, "abc"[number % 3], f"p{number % 20}") for number in range(200)]
    train, val = (
        {int(float(np.ravel(each)[0])) % 20 for each in side}
        for side in sides(cls(source(rows), group_column="who"))
    )
    assert (len(train), len(val), train & val) == (18, 2, set())
    with pytest.raises(InputError, match="whom"):
        cls(source(rows), group_column="whom").setup("fit")


def test_a_text_that_every_group_has_is_never_scored():
    rows = [{"text": t, "label": k, "who": at % 10} for at, (t, k) in enumerate(ROWS)]
    rows += [{"text": "Thanks", "label": "a", "who": who} for who in range(10)]
    trained = TextClassificationData(rows, group_column="who")
    train, val = sides(trained)
    assert (train.count("Thanks"), val.count("Thanks"), len(val)) == (9, 0, 12)
    assert sides(restored(TextClassificationData(rows), trained)) == [train, val]


def test_rows_that_a_separate_file_shares_with_training_are_counted():
    test = [("new", "a"), *((text.upper(), label) for text, label in ROWS[1:4])]
    with pytest.warns(
        UserWarning, match=r"3 of 4 rows are also in the training data \(positions 1"
    ):
        TextClassificationData(ROWS, test_file=test).test_dataloader()
