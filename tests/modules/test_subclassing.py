"""What an override changes is what is trained and scored, and what it costs is said once."""

import dataclasses
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer, cli
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_ext import (
    InputError,
    LossTerms,
    SequenceClassifier,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext.encoders import BagEncoder, CNNEncoder
from lightning_ext.losses import (
    MaskedBCEWithLogitsLoss,
    MaskedCrossEntropyLoss,
    MaskedLossBase,
    MaskedMSELoss,
)
from tests.support.models import Regressor, labelled_texts, sgd
from tests.support.trainers import quiet_trainer

IDS, LENGTHS = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])


def loader(batches=4):
    return DataLoader([(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(batches)], None)


def warnings_of(model, validation=True, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = quiet_trainer(max_epochs=3, **options)
        trainer.fit(model, loader(), loader() if validation else None)
    return [str(warning.message) for warning in caught if "lightning_ext" in warning.filename]


class Flipped(SequenceClassifier):
    def forward(self, inputs, lengths):
        return super().forward(inputs, lengths).flip(1)


class Sliced(SequenceClassifier):
    def forward(self, inputs, lengths):
        return super().forward(inputs, lengths)[:, :2]


def test_a_forward_that_flips_the_default_classifiers_logits_learns_as_well():
    trainer = quiet_trainer(max_epochs=8)
    trainer.fit(Flipped(), TextClassificationData(labelled_texts(), batch_size=8))
    assert trainer.callback_metrics["val/accuracy"] == 1


def test_both_members_of_the_default_classifier_learn_through_an_override():
    model = Sliced(vocab_size=9, num_classes=3)
    model.training_loss(((IDS, LENGTHS), torch.tensor([0, 1]))).mean().backward()
    for gradient in (model.ngrams.weight.grad.T, model.head.weight.grad):
        assert gradient.abs().sum(1).bool().tolist() == [True, True, False]


def test_a_forward_that_does_without_the_bases_runs_once_a_step():
    calls = []

    class Own(SequenceClassifier):
        def forward(self, inputs, lengths):
            calls.append(1)
            return self.head(self.encode(inputs, lengths)[:, 0])

    Own(vocab_size=9, num_classes=2).training_loss(((IDS, LENGTHS), torch.tensor([0, 1])))
    assert calls == [1]


class OwnStep(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


class AddsToTheStep(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] + self(batch[0]).square().mean()


class AddsInPlace(Regressor):
    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        outputs["loss"] += self(batch[0]).square().mean()
        return outputs


class LogsInTheStep(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("rows", float(len(batch[0])))
        return super().training_step(batch, batch_idx)["loss"]


@pytest.mark.parametrize("cls", [OwnStep, AddsToTheStep, AddsInPlace])
def test_a_training_step_that_loses_exactness_is_refused(cls):
    with pytest.raises(InputError, match="training_step trains on a loss of its own"):
        warnings_of(cls(), accumulate_grad_batches=3)
    assert warnings_of(cls()) == warnings_of(LogsInTheStep(), accumulate_grad_batches=3) == []


class OwnLoss(Regressor):
    def training_loss(self, batch):
        return LossTerms((self(batch[0]) - batch[1]).abs().sum(), batch[1].numel())


class Replaced(Regressor):
    def training_loss(self, batch):
        terms = super().training_loss(batch)
        return dataclasses.replace(terms, total=2 * terms.total)


class Augmented(Regressor):
    def training_loss(self, batch):
        return super().training_loss((batch[0] + 1, batch[1]))


@pytest.mark.parametrize(
    ("cls", "validation", "expected"),
    [(OwnLoss, True, 1), (Replaced, True, 1), (OwnLoss, False, 0), (Augmented, True, 0)],
)
def test_a_training_loss_that_validation_does_not_share_is_warned_about_once(
    cls, validation, expected
):
    found = warnings_of(cls(), validation)
    assert len(found) == expected
    assert all("val/loss and test/loss do not use it" in message for message in found)


def test_callbacks_see_the_validation_run_that_has_just_ended():
    early, late = [], []
    watcher = LambdaCallback(
        on_validation_epoch_end=lambda t, _: early.append(float(t.callback_metrics["val/loss"])),
        on_validation_end=lambda t, _: late.append(float(t.callback_metrics["val/loss"])),
    )
    trainer = quiet_trainer(max_epochs=2, callbacks=[watcher])
    trainer.fit(Regressor(learning_rate=0.1), loader(), loader())
    assert early == late
    assert len(set(late)) == 2
    assert trainer.callbacks == [watcher]


def test_a_plateau_scheduler_follows_what_a_hook_logs_before_it_calls_super():
    class Own(Regressor):
        def on_validation_epoch_end(self):
            self.log("val/mine", 1.0)
            super().on_validation_epoch_end()

    plateau = partial(cli.ReduceLROnPlateau, monitor="val/mine", patience=0, factor=0.5)
    trainer = quiet_trainer(max_epochs=3)
    trainer.fit(Own(learning_rate=1.0, lr_scheduler=plateau), loader(), loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25


def test_a_plateau_scheduler_whose_score_is_never_logged_says_so():
    class Silent(Regressor):
        def validation_step(self, batch, batch_idx):
            pass

    model = Silent(lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    with pytest.raises(InputError, match=r"follows val/loss.*self\.log it there"):
        quiet_trainer().fit(model, loader(), loader())


def test_the_tuner_and_a_reused_trainer_leave_the_logs_right():
    model, trainer, data = Regressor(learning_rate=0.1), quiet_trainer(), loader()
    Tuner(trainer).lr_find(model, data, data, num_training=30)
    model.learning_rate = 0.0
    trainer.fit(model, data, data)
    logged = dict(trainer.callback_metrics)
    other = Regressor()
    expected = [torch.stack([m.loss(m(x), y) for x, y in data]).mean() for m in (model, other)]
    assert logged["val/loss"].item() == pytest.approx(expected[0].item())
    assert trainer.validate(other, data)[0]["val/loss"] == pytest.approx(expected[1].item())


@pytest.mark.parametrize(
    ("options", "target", "advice"),
    [
        ({"num_classes": 1, "loss": MaskedMSELoss()}, torch.ones(2, 1), "SequenceRegressor"),
        ({"num_classes": 2, "loss": MaskedBCEWithLogitsLoss()}, torch.eye(2), "'multilabel'"),
        (
            {"num_classes": 2, "task": "multilabel", "loss": MaskedCrossEntropyLoss()},
            torch.tensor([0, 1]),
            "Use MaskedBCEWithLogitsLoss",
        ),
    ],
)
def test_a_loss_that_does_not_fit_the_task_is_named(options, target, advice):
    model = SequenceClassifier(BagEncoder(), vocab_size=9, **options)
    with pytest.raises(InputError, match=f"{type(model.loss).__name__} scores.*{advice}"):
        quiet_trainer().validate(model, DataLoader([((IDS, LENGTHS), target)], None))


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_trained_encoder_keeps_its_weights_in_a_new_model(by_hand):
    encoder = CNNEncoder(4)
    if by_hand:
        encoder.build(128)
    else:
        old = SequenceClassifier(encoder, vocab_size=9, num_classes=2, embedding_dim=16).eval()
        logits = old(IDS, LENGTHS)
    weights = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    new = SequenceClassifier(encoder, vocab_size=20, num_classes=3)
    assert new.encoder is encoder
    assert new(IDS, LENGTHS).shape == (2, 3)
    torch.testing.assert_close(encoder.state_dict(), weights, atol=0, rtol=0)
    assert by_hand or torch.equal(old.eval()(IDS, LENGTHS), logits)


def test_a_trained_encoder_of_another_width_is_refused_and_unharmed():
    old = SequenceClassifier(CNNEncoder(4), vocab_size=9, num_classes=2).eval()
    logits = old(IDS, LENGTHS)
    with pytest.raises(InputError, match="do not fit inputs of width 5"):
        SequenceClassifier(old.encoder, input_size=5, num_classes=2)
    assert torch.equal(old(IDS, LENGTHS), logits)


def test_an_encoder_with_layers_from_its_constructor_is_still_built():
    class Partly(nn.Module):
        output_size = 4

        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)

        def build(self, input_size):
            self.linear = nn.Linear(input_size, 4)

        def forward(self, x, lengths):
            return self.norm(self.linear(x))

    encoder = Partly()
    model = SequenceClassifier(encoder, vocab_size=9, num_classes=2, optimizer=sgd())
    assert model.encoder is encoder
    assert model(IDS, LENGTHS).shape == (2, 2)


def pops(batch):
    return batch.pop("inputs"), batch.pop("y")


def flips_in_place(batch):
    return batch["inputs"], batch["y"].neg_().add_(1)


@pytest.mark.parametrize(("read", "labels"), [(pops, [0, 1]), (flips_in_place, [1, 0])])
def test_the_default_classifier_lets_forward_batch_change_its_batch(read, labels):
    class Own(SequenceClassifier):
        def forward_batch(self, batch):
            return super().forward_batch(read(batch))

    model = Own(vocab_size=9, num_classes=2).eval()
    torch.nn.init.normal_(model.ngrams.weight)
    model.training = True  # the members train apart, without dropout
    batch = {"inputs": (IDS, LENGTHS), "y": torch.tensor([0, 1])}
    found = model.training_loss(batch).total
    found.backward()
    model.__class__ = SequenceClassifier
    assert found == model.training_loss(((IDS, LENGTHS), torch.tensor(labels))).total


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_save_hook_can_change_the_stored_arguments_without_super(weights_only):
    class Own(Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"]["learning_rate"] = 7.0

    trainer = quiet_trainer()
    trainer.fit(model := Own(), loader())
    trainer.save_checkpoint("model.ckpt", weights_only=weights_only)
    assert Own.load_from_checkpoint("model.ckpt").learning_rate == 7
    assert "on_save_checkpoint" not in vars(model)


def test_a_plateau_scheduler_steps_in_a_barebones_trainer():
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99)
    trainer = Trainer(barebones=True, max_epochs=2, accelerator="cpu")
    trainer.fit(Regressor(learning_rate=0.1, lr_scheduler=plateau), loader(), loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)


def test_a_taggers_own_loss_and_labels_are_used_and_never_meet_minus_100():
    class Entropy(MaskedLossBase):
        def elementwise(self, input, target):
            return -input.log_softmax(-1).gather(-1, target.unsqueeze(-1)).squeeze(-1)

    class Shouting(TokenClassifier):
        labels = ("A", "B")

    model = Shouting(BagEncoder(), loss=Entropy())
    data = TokenClassificationData([(["cat", "dogs"], ["a", "b"])] * 9, val_fraction=0)
    quiet_trainer().fit(model.eval(), data)
    assert set(model.tag([["cat", "dogs"]])[0]) <= {"A", "B"}
    batch = (IDS % 2, LENGTHS), torch.tensor([[0, -100, 1], [-100, 1, 1]])
    [scores] = quiet_trainer().test(model, DataLoader([batch], None), verbose=False)
    logits = model(*batch[0]).flatten(0, 1)[[0, 2, 4]]
    expected = nn.functional.cross_entropy(logits, torch.tensor([0, 1, 1]))
    assert scores["test/loss"] == pytest.approx(expected.item())
