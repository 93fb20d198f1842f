import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from scipy.optimize import minimize_scalar
from sklearn import metrics as sk
from sklearn.dummy import DummyClassifier
from sklearn.utils.class_weight import compute_class_weight
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_ext import InputError, JSONLogger, SequenceClassifier, TextClassificationData
from lightning_ext.modules.tasks import _classes
from lightning_ext.stats import alone
from tests.support.jobs import tables_in
from tests.support.models import TOPICS, labelled_texts
from tests.support.trainers import quiet_trainer


def noisy(count, seed):
    rng = random.Random(seed)
    rows = labelled_texts(count, seed)
    return [(text, rng.choice(list(TOPICS)) if rng.random() < 0.3 else y) for text, y in rows]


def noisy_data():
    return TextClassificationData(noisy(300, 0), noisy(150, 1), noisy(150, 2))


def probabilities_of(model, rows):
    answers = model.classify([text for text, _ in rows])
    probabilities = torch.tensor([list(answer.probabilities.values()) for answer in answers])
    return probabilities, torch.tensor([model.labels.index(label) for _, label in rows])


def further_temperature(model, rows):
    """Return the one that SciPy finds on top of the model's own."""
    probabilities, labels = probabilities_of(model, rows)
    loss = lambda t: F.cross_entropy(probabilities.double().log() / t, labels).item()  # noqa: E731
    return minimize_scalar(loss, bounds=(0.02, 50), method="bounded").x


@pytest.mark.parametrize("averaged", [False, True])
def test_each_checkpoint_is_calibrated_for_its_own_weights(averaged):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    callbacks = [saver, *[WeightAveraging()] * averaged]
    trainer = quiet_trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(SequenceClassifier(label_smoothing=0.4), noisy_data())  # far too unsure
    for path in ("epoch=0.ckpt", "epoch=2.ckpt"):
        model = SequenceClassifier.load_from_checkpoint(path)
        assert further_temperature(model, noisy(150, 1)) == pytest.approx(1, abs=0.05)
    plain = SequenceClassifier.load_from_checkpoint("epoch=0.ckpt", calibrate=False)
    assert further_temperature(plain, noisy(150, 1)) != pytest.approx(1, abs=0.05)


def test_scores_and_tables_are_those_of_classifys_probabilities():
    model, trainer = SequenceClassifier(), quiet_trainer(max_epochs=3, logger=JSONLogger())
    trainer.fit(model, noisy_data())
    probabilities, labels = probabilities_of(model, noisy(150, 2))
    [scores] = trainer.test(model, noisy_data(), verbose=False)
    logits = torch.cat(
        trainer.predict(model, TextClassificationData(predict_file=[t for t, _ in noisy(150, 2)]))
    )
    torch.testing.assert_close(model.to_probabilities(logits), probabilities)

    constant = DummyClassifier().fit(labels.numpy(), labels.numpy()).predict(labels.numpy())
    expected = {
        "calibration_error": multiclass_calibration_error(probabilities, labels, 3, 15).item(),
        "constant_accuracy": sk.accuracy_score(labels.numpy(), constant),
        "constant_macro_f1": sk.f1_score(labels.numpy(), constant, average="macro"),
    }
    assert {name: scores[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
    tables, (confidence, answers) = tables_in(trainer.logger.log_dir), probabilities.max(1)
    assert sum(row["rows"] for row in tables["test/reliability"]) == 150
    assert tables["test/coverage"][0]["kept"] == 1
    for row in tables["test/coverage"]:
        kept = confidence >= row["confidence"]
        assert row["kept"] == pytest.approx(kept.float().mean().item(), abs=1e-4)
        accuracy = sk.accuracy_score(labels[kept], answers[kept])
        assert row["accuracy"] == pytest.approx(accuracy, abs=1e-4)
    for label in TOPICS:
        shown = [r["probability"] for r in tables["test/mistakes_by_class"] if r["label"] == label]
        wrong = (labels == model.labels.index(label)) & (answers != labels)
        assert shown == pytest.approx(confidence[wrong].topk(3).values.tolist(), abs=1e-4)


def test_a_few_rows_that_are_all_right_do_not_make_it_certain():
    model = SequenceClassifier()
    quiet_trainer(max_epochs=6).fit(
        model, TextClassificationData(labelled_texts(), labelled_texts(30))
    )
    assert 0.9 < probabilities_of(model, labelled_texts(30))[0].amax(1).mean() < 0.97


def test_very_many_logits_are_thinned_evenly(monkeypatch):
    monkeypatch.setattr(_classes, "_MOST_LOGITS", 100)
    sample = _classes.LogitSample()
    for rows in torch.arange(1000).split(7):
        sample.add(torch.stack([rows, -rows], 1), rows)
    logits, labels = sample.of_all_ranks(alone)
    assert labels.tolist() == logits[:, 0].tolist() == list(range(0, 1000, 32))


def rare_rows(count, seed):
    rows = labelled_texts(3 * count, seed)
    common, rare = ([row for row in rows if row[1] == label] for label in ("fruit", "tool"))
    return common[: count - count // 50] + rare[: count // 50]


@pytest.mark.parametrize(
    ("weights", "smoothing"),
    [("balanced", None), ({"tool": 49}, 0.2), (np.array([1.0, 49.0]), None), ([1, 49], 0.1)],
)
def test_class_weights_with_smoothing_do_not_give_every_row_the_rare_class(weights, smoothing):
    model = SequenceClassifier(class_weights=weights, label_smoothing=smoothing)
    trainer = quiet_trainer(max_epochs=3)
    data = TextClassificationData(rare_rows(600, 0), rare_rows(200, 1))
    trainer.fit(model, data)
    assert trainer.callback_metrics["val/macro_f1"] == 1
    trainer.save_checkpoint("model.ckpt")
    restored = SequenceClassifier.load_from_checkpoint("model.ckpt")
    labels = [label for _, label in rare_rows(600, 0)]
    expected = compute_class_weight("balanced", classes=np.array(model.labels), y=labels)
    np.testing.assert_allclose(
        restored.loss.weight / restored.loss.weight[0], expected / expected[0], 1e-5
    )


@pytest.mark.parametrize("soft", [False, True])
def test_a_rows_smoothed_loss_has_the_weight_of_its_label(soft):
    weights, logits = torch.tensor([1.0, 5.0, 20.0]), torch.randn(8, 3)
    labels, mask = torch.randint(3, (8,)), torch.arange(8) > 1
    loss = SequenceClassifier(class_weights=weights.tolist()).loss
    each = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none") * weights[labels]
    target = F.one_hot(labels, 3).float() if soft else labels.where(mask, -100)
    divisor = mask.sum() if soft else weights[labels][mask].sum()
    torch.testing.assert_close(loss(logits, target, mask), each[mask].sum() / divisor)


def test_very_uneven_classes_are_pointed_out():
    with pytest.warns(UserWarning, match="'fruit' has 98%.*balanced"):
        quiet_trainer(max_steps=1).fit(
            SequenceClassifier(), TextClassificationData(rare_rows(500, 0))
        )


def test_weights_that_cannot_be_applied_are_refused():
    with pytest.raises(InputError, match="'fish', but the classes are animal, fruit, tool"):
        quiet_trainer().fit(SequenceClassifier(class_weights={"fish": 2}), noisy_data())
    with pytest.raises(InputError, match="must be 'balanced'"):
        SequenceClassifier(class_weights="even")
    model = SequenceClassifier(vocab_size=5, num_classes=2, class_weights="balanced")
    with pytest.raises(InputError, match="loader of your own"):
        quiet_trainer().fit(model, DataLoader([((torch.ones(2).long(), 2), 0)]))


def test_weight_averaging_leaves_the_linear_models_features_as_they_are():
    def fitted(*callbacks):
        model = SequenceClassifier()
        quiet_trainer(max_epochs=3, callbacks=list(callbacks)).fit(model, noisy_data())
        return {name: own for name, own in model.ngrams.state_dict().items() if "extra" in name}

    averaged = fitted(WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9)))
    assert len(averaged) == 4
    torch.testing.assert_close(averaged, fitted(), atol=0, rtol=0)
