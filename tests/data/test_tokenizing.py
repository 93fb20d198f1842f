import logging

import pytest

from lightning_ext import TextClassificationData
from lightning_ext.data import _tokenizing
from lightning_ext.data._examples import Examples
from lightning_ext.data._tokenizing import TokenizerOptions
from lightning_ext.text import DataSpec
from tests.text.support import bert

MOLECULES = ["CC(=O)Oc1ccccc1C(=O)O", "CCO", "Clc1ccccc1Cl", "c1ccncc1", "CN1CCCC1c1cccnc1"]


def tokenizer_of(texts, **options):
    rows = [(text, "ab"[i % 2]) for i, text in enumerate(texts * 4)]
    return (
        TextClassificationData(rows, val_fraction=0, **options).complete_spec(DataSpec()).tokenizer
    )


@pytest.mark.parametrize(
    ("texts", "kept"),
    [
        (MOLECULES, True),
        (["aB3xQ9", "Zk81pL", "qqW2eR"], True),
        (["My iPhone Doesn't Work", "WHY IS IT SO SLOW", "Jean-Paul's car"], False),
        (["see https://t.co/aB3xQ9 @JohnDoe #MondayMood", "wow http://t.co/Zk81pL"], False),
        (["我的iPhone坏了", "这个WiFi很慢"], False),
    ],
)
def test_case_is_kept_only_where_it_carries_meaning(texts, kept, caplog):
    with caplog.at_level(logging.INFO, "lightning_ext"):
        assert tokenizer_of(texts).normalise("Co") == ("Co" if kept else "co")
    assert caplog.text.count("Keeping case") == kept
    assert tokenizer_of(texts, lowercase=kept).normalise("Co") == ("co" if kept else "Co")


def test_a_large_files_vocabulary_comes_from_one_sample_of_all_of_it(monkeypatch):
    monkeypatch.setattr(_tokenizing, "_SAMPLE_CHARACTERS", 500)
    texts = ["early words"] * 100 + ["late ones"] * 100
    assert tokenizer_of(texts) == tokenizer_of(texts)
    assert {"early", "late"} <= tokenizer_of(texts).words().keys()


@pytest.mark.parametrize(
    ("tokenizer", "setting"),
    [
        (lambda: bert(4), "--model.encoder.max_length"),
        (lambda: tokenizer_of(["a"], max_length=4), "--data.max_length"),
    ],
)
def test_both_warnings_about_length_name_the_setting_that_applies(tokenizer, setting):
    examples, tokenizer = Examples("rows", inputs=["a " * 9], positions=[1]), tokenizer()
    with pytest.warns(UserWarning, match="max_length") as caught:
        TokenizerOptions(100, 100, 1, None).encode(examples, tokenizer)
    assert [setting in str(each.message) for each in caught] == [True, True]
