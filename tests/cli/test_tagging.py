import json
from pathlib import Path

import pandas as pd
import pytest

from lightning_ext import TokenClassificationData, TokenClassifier
from lightning_ext.cli import main
from lightning_ext.text import split_words
from tests.support.trainers import quiet_trainer

QUIET = [
    "--ckpt_path=model.ckpt",
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
]
TEXTS = ["Ana flew, to Rome.", "", "Bo flew to Oslo. " * 12]


@pytest.fixture
def model():
    Path("tags.conll").write_text("Ana\tB-PER\nflew\tO\nto\tO\nRome\tB-LOC\n\n" * 20)
    model, trainer = TokenClassifier(embedding_dim=4), quiet_trainer()
    trainer.fit(model, TokenClassificationData("tags.conll", max_length=16))
    trainer.save_checkpoint("model.ckpt")
    return model


def test_a_table_of_texts_of_any_length_is_tagged_word_by_word_beside_its_kept_columns(model):
    table = pd.DataFrame({"id": ["a", "b", "c"], "text": TEXTS})
    table.to_csv("new.csv", index=False)
    table.to_parquet("new.parquet")
    table.to_json("new.jsonl", orient="records", lines=True)
    sentences = list(map(split_words, TEXTS))
    expected = [
        ("abc"[row], word, tag, row)
        for row, tags in enumerate(model.tag(sentences))
        for word, tag in zip(sentences[row], tags, strict=True)
    ]
    for file in "new.csv", "new.parquet", "new.jsonl":
        flags = [f"--data.predict_file={file}", "--keep_columns=id", "--output=out.jsonl"]
        main(["predict", *flags, *QUIET])
        rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
        assert [(r["id"], r["text"], r["label"], r["sentence"]) for r in rows] == expected
    with pytest.raises(SystemExit, match="one text in each row, but"):
        main(["predict", "--data.predict_file=tags.conll", "--keep_columns=1", *QUIET])


def test_a_tagger_is_scored_by_entity_type(model, capsys):
    main(["test", "--data.test_file=tags.conll", *QUIET])
    (table,) = capsys.readouterr().out.split("worst first:\n")[1:]
    assert {line.split()[0] for line in table.splitlines()[:3]} == {"type", "PER", "LOC"}
