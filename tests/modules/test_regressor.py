import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn.metrics import mean_absolute_error
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from lightning_ext import (
    FeatureSequenceData,
    InputError,
    JSONLogger,
    PerColumn,
    SequenceRegressor,
    TextClassificationData,
)
from lightning_ext.data import pad_collate
from tests.support.jobs import number_file, number_rows, tables_in
from tests.support.trainers import quiet_trainer

COLUMNS = ["price", "weight"]


def data(**options):
    files = number_file("train.csv", 400), None, number_file("test.csv", 90, seed=1)
    return TextClassificationData(*files, label_column=COLUMNS, batch_size=16, **options)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_columns_of_very_different_scales_are_both_learnt(precision):
    model, trainer = SequenceRegressor(), quiet_trainer(max_epochs=5, precision=precision)
    trainer.fit(model, data())
    [scores] = trainer.test(model, data(), verbose=False)
    for column in COLUMNS:
        assert scores[f"test/mae/{column}"] < 0.6 * scores[f"test/constant_mae/{column}"]


def test_scores_are_in_the_files_units_over_each_columns_known_rows():
    model = SequenceRegressor(metrics={"mse": PerColumn(MeanSquaredError(), COLUMNS)})
    trainer = quiet_trainer(logger=JSONLogger())
    trainer.fit(model, data())
    [scores] = trainer.test(model, data(), verbose=False)
    trainer.save_checkpoint("model.ckpt")

    rows = number_rows(90, seed=1)
    with pytest.warns(UserWarning, match="metrics"):
        restored = SequenceRegressor.load_from_checkpoint("model.ckpt")
    estimates = restored.estimate([row[0] for row in rows])
    tables, huber = tables_in(trainer.logger.log_dir), []
    for at, column in enumerate(COLUMNS):
        pairs = [(row[at + 1], own[column]) for row, own in zip(rows, estimates, strict=True)]
        truth, estimate = np.array([pair for pair in pairs if pair[0] is not None]).T
        expected = {
            "mae": mean_absolute_error(truth, estimate),
            "pearson": pearsonr(truth, estimate)[0],
            "constant_mae": mean_absolute_error(truth, np.full_like(truth, np.median(truth))),
            "mse": np.mean((truth - estimate) ** 2),
        }
        assert {k: scores[f"test/{k}/{column}"] for k in expected} == pytest.approx(expected, 1e-3)
        assert tables["test/per_column"][at]["support"] == len(truth)
        errors = np.abs(truth - estimate) / restored.data_spec.target_std[at]
        huber += np.where(errors < 1, errors**2 / 2, errors - 0.5).tolist()
    assert scores["test/loss"] == pytest.approx(np.mean(huber), rel=1e-3)
    worst = tables["test/mistakes"][0]
    assert worst["predicted"] == pytest.approx(model.estimate([worst["input"]])[0][worst["column"]])
    assert {row["column"] for row in tables["test/mistakes"]} == set(COLUMNS)


def test_feature_sequences_with_numpy_targets():
    random = np.random.default_rng(0)
    sequences = [random.normal(size=(random.integers(2, 6), 2)) for _ in range(300)]
    targets = np.array([2000 + 10 * sequence[:, 0].max() for sequence in sequences])
    trainer = quiet_trainer(max_epochs=8)
    trainer.fit(SequenceRegressor(), FeatureSequenceData((sequences, targets), batch_size=16))
    assert trainer.callback_metrics["val/pearson"] > 0.9
    assert trainer.callback_metrics["val/mae"] < 3


def test_a_loader_of_ones_own_may_give_one_column_as_flat_whole_numbers():
    rows = [([1 + i % 2] * 3, 100 + 20 * (i % 2)) for i in range(64)]
    model = SequenceRegressor(columns=["days"], target_mean=[110], target_std=[10], vocab_size=3)
    quiet_trainer(max_epochs=12).fit(model, DataLoader(rows, 8, collate_fn=pad_collate))
    estimates = model.eval()(torch.tensor([[1] * 3, [2] * 3]), [3, 3])
    torch.testing.assert_close(estimates, torch.tensor([[100.0], [120.0]]), atol=2, rtol=0)


def test_half_precision_weights_leave_the_scale_exact():
    model = SequenceRegressor(columns=["year"], target_mean=[2021], target_std=[1e-3], vocab_size=3)
    assert model.bfloat16()(torch.tensor([[1]]), [1]).item() == pytest.approx(2021, abs=0.01)


def test_a_constant_column_and_one_without_test_values_give_no_false_score():
    train = {"text": ["a pear", "a saw"] * 10, "x": [3.0] * 20, "y": [1.0, 2.0] * 10}
    test = train | {"y": [None] * 20}
    model, trainer = SequenceRegressor(), quiet_trainer()
    both = TextClassificationData(train, test_file=test, label_column=["x", "y"])
    trainer.fit(model, both)
    [scores] = trainer.test(model, both, verbose=False)
    assert np.isnan([scores["test/pearson/x"], scores["test/mae/y"]]).all()
    assert scores["test/mae"] == scores["test/mae/x"] < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SequenceRegressor(columns="price"), "must be a list"),
        (lambda: SequenceRegressor(columns=COLUMNS, target_mean=[1]), "2 columns"),
        (lambda: SequenceRegressor(vocab_size=5)(torch.ones(1, 1), [1]), "Give it columns"),
        (
            lambda: SequenceRegressor(columns=COLUMNS, vocab_size=5).training_loss(
                ((torch.ones(4, 1).long(), [1] * 4), torch.ones(4))
            ),
            r"must be \[batch, 2\]",
        ),
    ],
)
def test_what_does_not_fit_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
