import warnings
from dataclasses import replace

import numpy as np
import pytest
from lightning.pytorch import Trainer

from lightning_ext import (
    FeatureSequenceData,
    InputError,
    TextClassificationData,
    TokenClassificationData,
)
from lightning_ext.text import DataSpec
from tests.data.support import Keeper, save, save_csv

TAGGED = "Ana\tB-person\nsings\tO\nwell\tO\n\nIn\tO\nold\tO\nParis\tB-place\n\n" * 10


def labelled(*labels):
    return [(f"text number {i}", label) for i, label in enumerate(labels * 10)]


def flags():
    rows = ((f"text number {i}", i % 2, i // 2 % 2, i // 4 % 2) for i in range(20))
    return save_csv([("text", "target", "insult", "threat"), *rows])


def fit(task, data):
    model = Keeper(DataSpec(task=task))
    Trainer(fast_dev_run=True, enable_progress_bar=False, accelerator="cpu").fit(model, data)
    return model


def test_one_datamodule_serves_a_model_of_each_task_in_turn():
    data = TextClassificationData(labelled("1", "2", "3"), batch_size=4)
    data.setup("fit")
    for task, shape in ("regression", (4, 1)), ("multilabel", (4, 3)), ("multiclass", (4,)):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*checkpoint")
            assert fit(task, data).batches["train"][0][1].shape == shape


def test_the_task_does_not_defeat_the_caches():
    data = TextClassificationData(labelled("a", "b"))
    plain, with_task = (data.complete_spec(DataSpec(task=task)) for task in (None, "multiclass"))
    assert with_task == replace(plain, task="multiclass")
    assert with_task.tokenizer is plain.tokenizer
    rows = data.train_dataloader().dataset
    fit("multiclass", data)
    assert data.train_dataloader().dataset is rows


@pytest.mark.parametrize(
    ("task", "data", "advice"),
    [
        ("multiclass", lambda: TextClassificationData(flags(), label_separator=","), "multilabel"),
        ("multiclass", lambda: TextClassificationData(flags(), label_column="*t"), "multilabel"),
        ("multiclass", lambda: TextClassificationData(labelled(["a", "b"], "a")), "multilabel"),
        ("multiclass", lambda: TextClassificationData(flags(), task="regression"), "SequenceRegr"),
        ("multiclass", lambda: TokenClassificationData(save(TAGGED)), "TokenClassifier"),
        ("multiclass", lambda: FeatureSequenceData((np.ones((3, 2)), np.eye(3))), "multilabel"),
        ("regression", lambda: TextClassificationData(labelled("a", "b")), "SequenceClassifier"),
        ("regression", lambda: TextClassificationData(save(TAGGED)), "TokenClassifier"),
        ("tagging", lambda: TextClassificationData(flags()), "SequenceClassifier"),
        ("tagging", lambda: FeatureSequenceData((np.ones((2, 2)), [0, 1])), "SequenceClassifier"),
    ],
)
def test_a_mismatch_names_the_flag_to_use(task, data, advice):
    with pytest.raises(InputError, match=f"--model(.task)? {advice}"):
        fit(task, data())


@pytest.mark.parametrize(
    ("source", "flag"),
    [
        (lambda: labelled("4", "27", "4,27"), "--model.task multilabel"),
        (lambda: labelled("a|b", "b|c", "c|a"), "--model.task multilabel"),
        (lambda: labelled('["a", "b"]', '["a"]'), "--model.task multilabel"),
        (lambda: labelled("a", "b", "c", "a b", "b c"), "--model.task multilabel"),
        (lambda: labelled("3", "4", "5", "4,5"), "--model SequenceRegressor"),
        (lambda: [*labelled("a", "b"), ("20 rows", 20)], "row of totals"),
        (flags, "--model.task multilabel"),
        (lambda: labelled(1, 2.5, 3.25, 4.1), "--model SequenceRegressor"),
        (lambda: labelled("1,5", "2,25", "3,75"), "--model SequenceRegressor"),
        (lambda: save(TAGGED, "a.conll"), "--model TokenClassifier"),
        (lambda: save(TAGGED.replace("B-", "").replace("O", "X")), "--model TokenClassifier"),
    ],
)
def test_classes_that_look_like_another_task_are_refused_unless_they_are_meant(source, flag):
    with pytest.raises(InputError, match=flag):
        fit("multiclass", TextClassificationData(source()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*--model")
        TextClassificationData(source(), task="multiclass").train_dataloader()


@pytest.mark.parametrize(
    "labels",
    [
        ("Arts, Culture", "Sport", "Science, Nature"),
        ("Arts, Culture", "Arts", "Sport"),
        ("Sport|Golf", "Sport|Tennis", "News|World"),
        (1, 2, 3, 4, 5),
        ("1.0", "2.0", "3.0", "4.0"),
        (0, 0.5, 1),
    ],
)
def test_ordinary_classes_raise_no_alarm(labels):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        TextClassificationData(save_csv([("text", "label"), *labelled(*labels)])).setup("fit")
