"""What was written is what is trained, scored and saved, or else it is refused."""

import errno
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from scipy.stats import pearsonr
from sklearn.metrics import r2_score
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, PearsonCorrCoef, R2Score

from lightning_ext import InputError, SequenceClassifier, StepGuard, TextClassificationData
from lightning_ext.losses import MaskedBCEWithLogitsLoss, MaskedCrossEntropyLoss
from tests.cli.test_commands import fit, logged
from tests.support.models import Regressor, labelled_texts
from tests.support.trainers import quiet_trainer

X, Y = torch.randn(2, 24, 3, generator=torch.Generator().manual_seed(0))
ROWS = DataLoader(TensorDataset(X, Y[:, :2]), batch_size=4)


class AddsLater(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (1 if batch_idx < 2 else 2)


def test_an_own_step_that_changes_the_loss_later_is_refused_only_where_it_matters():
    quiet_trainer().fit(AddsLater(), ROWS)
    with pytest.raises(InputError, match=r"AddsLater\.training_step trains on a loss of its own"):
        quiet_trainer(accumulate_grad_batches=2).fit(AddsLater(), ROWS)


@pytest.mark.parametrize(
    "other",
    [
        {"optimizer": partial(SGD, lr=0.1)},
        {"optimizer": partial(Adam, lr=0.001)},  # which is also its default
        {"optimizer": lambda parameters: SGD(parameters, lr=0.1)},
        {"lr_scheduler": partial(OneCycleLR, max_lr=0.1)},
    ],
)
def test_two_learning_rates_are_refused(other):
    with pytest.raises(InputError, match=r"learning_rate is 0\.003, but the .*lr is 0\.(1|001)\."):
        quiet_trainer().fit(Regressor(learning_rate=0.003, **other), ROWS)


def test_a_scheduler_from_the_command_line_gets_the_fits_length():
    flags = ["--model.optimizer=SGD", "--model.learning_rate=0.1", "--trainer.log_every_n_steps=1"]
    fit("--model.lr_scheduler=CosineAnnealingLR", "--trainer.max_epochs=2", *flags)
    rates = [rate for name, _, rate in logged() if name == "train/learning_rate"]
    expected = 0.05 * (1 + np.cos(np.pi * np.arange(len(rates)) / len(rates)))
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


def test_a_model_whose_optimizer_was_not_stored_predicts_but_does_not_train_with_another():
    trainer = quiet_trainer()
    trainer.fit(Regressor(optimizer=lambda parameters: SGD(parameters, lr=0.1)), ROWS)
    trainer.save_checkpoint("model.ckpt")
    with pytest.warns(UserWarning, match="Predictions do not need it"):
        model = Regressor.load_from_checkpoint("model.ckpt")
    assert len(quiet_trainer().predict(model, ROWS)) == len(ROWS)
    with pytest.raises(InputError, match="could not store optimizer, which a fit needs"):
        quiet_trainer().fit(model, ROWS)


def test_scores_that_compare_rows_are_averaged_over_the_columns():
    target = Y[:, :2] + torch.tensor([0.0, 100.0])
    target[::3, 0] = torch.nan
    model = Regressor(metrics={"r2": R2Score(), "r": PearsonCorrCoef()})
    [scores] = quiet_trainer().validate(model, DataLoader(TensorDataset(X, target), 5))
    columns = [
        (t[~t.isnan()], o[~t.isnan()]) for t, o in zip(target.T, model(X).detach().T, strict=True)
    ]
    for name, score in {"r2": r2_score, "r": lambda *pair: pearsonr(*pair)[0]}.items():
        expected = [score(*column) for column in columns]
        found = [scores[f"val/{name}/0"], scores[f"val/{name}/1"], scores[f"val/{name}"]]
        np.testing.assert_allclose(found, [*expected, np.mean(expected)], rtol=2e-3)


@pytest.mark.filterwarnings("ignore:StepGuard")
def test_a_skipped_step_is_left_out_of_the_training_metrics():
    model = Regressor(metrics={"mae": MeanAbsoluteError()}, train_metrics=True, learning_rate=0)
    spoiled = X.index_fill(0, torch.tensor(9), torch.nan)
    trainer = quiet_trainer(callbacks=[StepGuard()], accumulate_grad_batches=2)
    trainer.fit(model, DataLoader(TensorDataset(spoiled, Y[:, :2]), batch_size=4))
    kept = [*range(8), *range(16, 24)]
    expected = F.l1_loss(model(X[kept]), Y[kept, :2]).item()
    assert trainer.callback_metrics["train/mae"].item() == pytest.approx(expected)


def test_a_last_dimension_that_varies_is_no_set_of_columns():
    model = Regressor(metrics=R2Score())
    model.forward = lambda x: x
    with pytest.raises(InputError, match=r"was 3 and is now 2.*\[batch, time, 1\]"):
        quiet_trainer().validate(model, DataLoader([(X, Y), (X[:, :2], Y[:, :2])], None))
    batches = [(X[..., None], Y[..., None]), (X[:, :2, None], Y[:, :2, None])]
    [scores] = quiet_trainer().validate(model, DataLoader(batches, None))
    target, output = (torch.cat([t.flatten(), t[:, :2].flatten()]) for t in (Y, X))
    assert scores["val/R2Score"] == pytest.approx(r2_score(target, output), rel=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 3.0, 2.0, 5.0])])
@pytest.mark.parametrize("is_soft", [False, True])
def test_a_class_that_is_ruled_out_is_as_if_it_were_not_there(is_soft, weight, smoothing):
    target = Y.softmax(1) if is_soft else Y.argmax(1)
    logits, plain = F.pad(X, (0, 1), value=-torch.inf).requires_grad_(), X.clone().requires_grad_()
    loss = MaskedCrossEntropyLoss(weight, label_smoothing=smoothing)
    found = loss(logits, F.pad(target, (0, 1)) if is_soft else target)
    fewer = None if weight is None else weight[:3]
    expected = F.cross_entropy(plain, target, fewer, label_smoothing=smoothing)
    (found + expected).backward()
    torch.testing.assert_close((found, logits.grad), (expected, F.pad(plain.grad, (0, 1))))


def test_a_label_that_is_ruled_out_costs_nothing():
    logits = torch.tensor([[0.0, -torch.inf, torch.inf]], requires_grad=True)
    loss = MaskedBCEWithLogitsLoss(reduction="sum")(logits, torch.tensor([[1.0, 0.0, 1.0]]))
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (pytest.approx(np.log(2)), [[-0.5, 0, 0]])


def test_lightnings_callbacks_find_the_layers_of_a_model_that_is_built_from_its_data():
    model, data = SequenceClassifier(embedding_dim=4), TextClassificationData(labelled_texts(40))
    quiet_trainer(callbacks=[ModelPruning("l1_unstructured", amount=0.3)]).fit(model, data)
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    assert (weights == 0).float().mean() > 0.25

    model, averaging = SequenceClassifier(embedding_dim=4), StochasticWeightAveraging(0.01, 1)
    quiet_trainer(callbacks=[averaging], max_epochs=3).fit(model, data)
    assert averaging.n_averaged == 3
    torch.testing.assert_close(model.head.weight, averaging._average_model.head.weight)


def test_a_checkpoint_that_cannot_be_written_is_an_error_before_the_first_step(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")  # a mode would not stop root

    def fit_and_save():
        trainer = quiet_trainer(callbacks=[ModelCheckpoint("locked")], enable_checkpointing=True)
        with pytest.raises(InputError, match=r"cannot be written.*Permission denied"):
            trainer.fit(Regressor(), ROWS)
        return trainer.global_step

    monkeypatch.setattr(torch, "save", refuse)
    assert fit_and_save() == len(ROWS)
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", refuse)
    assert fit_and_save() == 0
