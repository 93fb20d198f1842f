"""Scores over entities, and the tags that they are over, against seqeval."""

import csv
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from seqeval import metrics as seqeval, scheme as strict
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from lightning_ext import JSONLogger, TokenClassificationData, TokenClassifier
from lightning_ext.cli._predict import PredictionFile
from lightning_ext.data import pad_collate
from lightning_ext.encoders import BagEncoder
from tests.support.entities import SCHEMES, tagged_sentences, tags_in
from tests.support.trainers import quiet_trainer, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(ill-defined|seems not to be NE tag)")

SCORES = ("precision", "recall", "f1")


class Echo(TokenClassifier):
    """Answers each position with the class of its id."""

    def forward(self, inputs, lengths):
        return F.one_hot(inputs, len(self.labels)).float()


class Erratic(TokenClassifier):
    """Has random logits for each token, which no scheme binds."""

    def forward(self, inputs, lengths):
        shape = self.embedding.num_embeddings, len(self.labels)
        return 4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))[inputs]


def labels_of(letters):
    return ["O", *(f"{letter}-{kind}" for letter in letters for kind in ("org", "work-of-art"))]


def random_tags(labels, count=61):
    """Return true and predicted tags, in any order."""
    rng = random.Random(0)
    truth = [rng.choices(labels, k=rng.randint(1, 12)) for _ in range(count)]
    return truth, [[rng.choice([tag, tag, *rng.choices(labels)]) for tag in row] for row in truth]


def echoed(labels, truth, guesses, batch_size, trainer, **options):
    """Validate on words that are each followed by a further token, which has no target."""
    rows = [
        (
            [index for tag in guessed for index in (labels.index(tag), 1)],
            [index for tag in true for index in (labels.index(tag), -100)],
        )
        for true, guessed in zip(truth, guesses, strict=True)
    ]
    model = Echo(labels=labels, vocab_size=len(labels), **options)
    loader = DataLoader(rows, batch_size, collate_fn=lambda b: pad_collate(b, per_position=True))
    return trainer.validate(model, loader, verbose=False)[0]


def assert_seqevals(logged, truth, guesses, stage="val", **options):
    expected = [getattr(seqeval, f"{name}_score")(truth, guesses, **options) for name in SCORES]
    assert [logged[f"{stage}/entity_{name}"] for name in SCORES] == pytest.approx(expected)
    assert logged[f"{stage}/accuracy"] == pytest.approx(seqeval.accuracy_score(truth, guesses))


@pytest.mark.parametrize("batch_size", [1, 7, 100])
@pytest.mark.parametrize("labels", [labels_of("BI"), labels_of("BIES"), labels_of("I"), [*"BIO"]])
def test_scores_of_any_tags_equal_seqevals(labels, batch_size):
    truth, guesses = random_tags(labels)
    assert_seqevals(echoed(labels, truth, guesses, batch_size, quiet_trainer()), truth, guesses)


def test_the_table_by_type_equals_seqevals():
    labels, logger = labels_of("BI"), JSONLogger()
    truth, guesses = random_tags(labels)
    echoed(labels, truth, guesses, 8, quiet_trainer(logger=logger))
    lines = map(json.loads, Path(logger.log_dir, "summaries.jsonl").read_text().splitlines())
    [table] = (line for line in lines if line.get("name") == "val/per_entity")
    assert table["columns"] == ["type", "precision", "recall", "f1", "support"]
    assert [row[0] for row in table["rows"]] == ["org", "work-of-art"]
    expected = np.transpose(precision_recall_fscore_support(truth, guesses))
    np.testing.assert_allclose([row[1:] for row in table["rows"]], expected, atol=1e-4)


def test_a_tagger_that_finds_nothing_scores_zero():
    logged = echoed(labels_of("BI"), [["O", "B-org"]], [["O", "O"]], 1, quiet_trainer())
    assert [logged[f"val/entity_{name}"] for name in SCORES] == [0, 0, 0]


def test_a_metric_of_ones_own_is_logged_too():
    labels = labels_of("BI")
    metrics = {"own": MulticlassAccuracy(len(labels), average="micro")}
    logged = echoed(labels, *random_tags(labels), 8, quiet_trainer(), metrics=metrics)
    assert logged["val/own"] == pytest.approx(logged["val/accuracy"])


def scores_on_ranks():
    trainer = quiet_trainer(devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
    logged = echoed(labels_of("BI"), *random_tags(labels_of("BI")), 4, trainer)
    trainer.fit(model := TokenClassifier(), TokenClassificationData(tagged_sentences(40)))
    return logged, model.head.weight.detach()


def test_ranks_give_the_scores_of_one_process_and_train_one_tagger(tmp_path):
    (first, weights), (second, others) = run_on_ranks(scores_on_ranks, 2, tmp_path)
    assert first == second
    assert_seqevals(first, *random_tags(labels_of("BI")))
    assert torch.equal(weights, others)


@pytest.mark.parametrize("labels", [["NOUN", "VERB"], ["O", "place"], ["B", "M"], ["B-x", "X"]])
def test_other_tags_have_no_entity_scores(labels):
    assert not any(
        "entity" in key for key in echoed(labels, [labels], [labels], 1, quiet_trainer())
    )
    assert TokenClassifier(labels=labels)._task.monitor() == ("val/loss", "min")


def test_the_best_tagger_of_entities_has_the_highest_f1():
    assert TokenClassifier(labels=labels_of("BI"))._task.monitor() == ("val/entity_f1", "max")


def rewritten(tags, scheme):
    """Return the tags that the scheme gives the entities which seqeval finds."""
    tags = [{"L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:] for tag in tags]
    chunks, done = [], 0
    for kind, first, last in get_entities(tags):
        chunks += [(None, 1)] * (first - done) + [(kind, last + 1 - first)]
        done = last + 1
    return tags_in(scheme, chunks + [(None, 1)] * (len(tags) - done))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tags_keep_to_the_training_scheme_alike_everywhere(scheme):
    rows = tagged_sentences(60, scheme, seed=1, most_chunks=12)
    sentences, truth = map(list, zip(*rows, strict=True))
    model, trainer = Erratic(BagEncoder()), quiet_trainer()
    data = TokenClassificationData(tagged_sentences(100, scheme), rows, batch_size=7)
    trainer.validate(model, data, verbose=False)
    model._task.calibration.temperature = 3.0
    trainer.save_checkpoint("tagger.ckpt")
    model = Erratic.load_from_checkpoint("tagger.ckpt")

    guesses = model.tag(sentences)
    assert guesses == [rewritten(tags, scheme) for tags in guesses]
    assert len({tag[0] for tags in guesses for tag in tags}) >= 3

    texts = list(map(" ".join, sentences))
    data = TokenClassificationData(test_file=rows, predict_file=texts, batch_size=5)
    trainer = quiet_trainer(callbacks=[PredictionFile(Path("tags.csv"))])
    options = {"mode": "strict", "scheme": strict.BILOU} if scheme == "BILOU" else {}
    assert_seqevals(trainer.test(model, data, verbose=False)[0], truth, guesses, "test", **options)

    trainer.predict(model, data)
    with Path("tags.csv").open(encoding="utf-8-sig") as file:
        header, *written = csv.reader(file)
    assert header == ["text", "label", "probability", "sentence"]
    assert [(word, tag, int(number)) for word, tag, _, number in written] == [
        (word, tag, number)
        for number, row in enumerate(zip(sentences, guesses, strict=True))
        for word, tag in zip(*row, strict=True)
    ]

    for found, words, tags in zip(model.entities(texts), sentences, guesses, strict=True):
        spans = get_entities(rewritten(tags, "BIO"))
        expected = [(kind, " ".join(words[first : last + 1])) for kind, first, last in spans]
        assert [(entity.label, entity.text) for entity in found] == expected


def test_no_scheme_is_forced_on_data_that_follows_none():
    rows = tagged_sentences(50, "BIO") + tagged_sentences(50, "IOB1")
    model = Erratic(BagEncoder())
    quiet_trainer().validate(model, TokenClassificationData(rows), verbose=False)
    words = ["Ana", "flew", "to", "Lima", "and", "met", "Zoë", "."]
    ids = torch.from_numpy(model.data_spec.tokenizer.encode_words([words]).ids).long()
    assert model.tag([words]) == [[model.labels[i] for i in model(ids, None).argmax(1)]]
