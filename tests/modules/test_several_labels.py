import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.special import expit, logit
from sklearn import metrics as sk

from lightning_ext import JSONLogger, SequenceClassifier, TextClassificationData
from lightning_ext.modules.tasks._classes import best_threshold
from lightning_ext.modules.tasks._multilabel import auroc, shrunk_thresholds
from tests.support.jobs import label_file, label_rows, tables_in
from tests.support.models import TOPICS
from tests.support.trainers import quiet_trainer


def noisy_data(**options):
    names = ("train", "val", "test")
    files = [label_file(f"{name}.csv", seed=seed, noise=0.15) for seed, name in enumerate(names)]
    return TextClassificationData(*files, label_column=list(TOPICS), **options)


def known_columns(model, rows):
    """Return each label's truth, answer and probability over the rows where it is known."""
    answers = model.classify([row[0] for row in rows])
    return [
        np.array(
            [
                (row[at], label in answer.labels, answer.probabilities[label])
                for row, answer in zip(rows, answers, strict=True)
                if row[at] is not None
            ]
        ).T
        for at, label in enumerate(TOPICS, 1)
    ]


def test_scores_over_the_known_labels_equal_scikit_learns():
    model, data, logger = SequenceClassifier(task="multilabel"), noisy_data(), JSONLogger()
    trainer = quiet_trainer(max_epochs=4, logger=logger)
    trainer.fit(model, data)
    [scores] = trainer.test(model, data, verbose=False)

    columns = known_columns(model, label_rows(200, seed=2, noise=0.15))
    pooled = np.concatenate(columns, 1)
    always = [sk.f1_score(truth, np.ones_like(truth)) for truth, *_ in columns]
    expected = {
        "accuracy": sk.accuracy_score(*pooled[:2]),
        "micro_f1": sk.f1_score(*pooled[:2]),
        "macro_f1": np.mean([sk.f1_score(*column[:2]) for column in columns]),
        "micro_auroc": sk.roc_auc_score(*pooled[::2]),
        "macro_auroc": np.mean([sk.roc_auc_score(*column[::2]) for column in columns]),
        "constant_macro_f1": np.mean(always),
        "constant_micro_f1": sk.f1_score(pooled[0], np.ones_like(pooled[0])),
    }
    assert {name: scores[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert scores["test/macro_auroc"] > 0.75
    tables = tables_in(logger.log_dir)
    assert {row["class"]: row["threshold"] for row in tables["test/per_class"]} == model.thresholds
    assert len(tables["test/mistakes"]) == 25
    for row in tables["test/mistakes"] + tables["test/mistakes_by_class"]:
        [answer] = model.classify([row["input"]])
        assert (row["predicted"].removeprefix("not ") in answer.labels) == (
            row["label"][:4] == "not "
        )


def best_cut(truth, probability):
    """Return the logit halfway between the two between which scikit-learn's F1 is best."""
    precision, recall, cuts = sk.precision_recall_curve(truth, probability)
    best = np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])
    return logit(cuts[best - 1 : best + 1]).mean()


def test_one_positive_row_hardly_moves_its_labels_threshold():
    logits = np.linspace(-6, 6, 200, dtype=np.float32)
    columns = [(logits, logits > 1), (logits, np.arange(200) == 20), (logits, logits > 9)]
    common, rare, absent = shrunk_thresholds(columns)
    assert (common, absent) == pytest.approx([expit(1)] * 2, abs=0.01)
    assert expit(0.4) < rare < common


def test_thresholds_are_near_the_best_on_validation_and_come_back_from_a_checkpoint():
    model, trainer = SequenceClassifier(task="multilabel"), quiet_trainer(max_epochs=2)
    trainer.fit(model, noisy_data())
    chosen = model.thresholds
    assert set(chosen.values()) != {0.5}
    columns = known_columns(model, label_rows(200, seed=1, noise=0.15))
    shared = best_cut(*np.concatenate(columns, 1)[::2])
    for (truth, _, probability), found in zip(columns, chosen.values(), strict=True):
        rows = min(truth.sum(), len(truth) - truth.sum())
        expected = np.average([shared, best_cut(truth, probability)], weights=[10, rows])
        assert found == pytest.approx(expit(expected), abs=2e-3)

    trainer.test(model, noisy_data(), verbose=False)
    trainer.save_checkpoint("model.ckpt")
    assert SequenceClassifier.load_from_checkpoint("model.ckpt").thresholds == chosen
    plain = SequenceClassifier.load_from_checkpoint("model.ckpt", calibrate=False)
    assert set(plain.thresholds.values()) == {0.5}


@given(st.lists(st.tuples(st.integers(-40, 40), st.booleans()), min_size=2, max_size=30))
def test_threshold_and_auroc_agree_with_trying_every_cut_also_among_ties(rows):
    logits, present = np.array([r[0] / 4 for r in rows], np.float32), np.array([r[1] for r in rows])
    if present.all() or not present.any() or len(set(logits)) == 1:
        assert best_threshold(logits, present) == 0.5
        return
    answer = torch.from_numpy(logits).sigmoid().double().numpy() > best_threshold(logits, present)
    best = max(sk.f1_score(present, logits >= cut) for cut in set(logits))
    assert sk.f1_score(present, answer) == pytest.approx(best)
    assert auroc(logits, present) == pytest.approx(sk.roc_auc_score(present, logits))


def test_balanced_weighs_positives_by_their_odds_among_the_known_rows():
    model = SequenceClassifier(task="multilabel", class_weights="balanced")
    trainer = quiet_trainer()
    trainer.fit(model, noisy_data())
    trainer.save_checkpoint("model.ckpt")
    flags = list(zip(*label_rows(200, noise=0.15), strict=True))[1:]
    expected = torch.tensor([column.count(0) / column.count(1) for column in flags])
    for each in model, SequenceClassifier.load_from_checkpoint("model.ckpt"):
        torch.testing.assert_close(each.loss.pos_weight, expected)
