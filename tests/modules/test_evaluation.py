import math
import os
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, LambdaCallback, ModelCheckpoint
from scipy.stats import spearmanr
from sklearn.metrics import (
    accuracy_score,
    f1_score,
    mean_absolute_error,
    mean_squared_error,
    roc_auc_score,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanAbsoluteError, SpearmanCorrCoef
from torchmetrics.classification import BinaryAccuracy, MulticlassAUROC
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_ext import SequenceClassifier
from lightning_ext._utils.errors import InputError
from lightning_ext.data import pad_collate
from lightning_ext.losses import MaskedBCEWithLogitsLoss
from tests.support.models import Regressor, sgd
from tests.support.trainers import quiet_trainer, run_on_ranks

ROWS = 67  # which neither 2 nor 3 divides


def rows(count=ROWS, seed=0, missing=0.4):
    generator = torch.Generator().manual_seed(seed)
    x, target = (torch.randn(count, width, generator=generator) for width in (3, 2))
    target[torch.rand(count, 2, generator=generator) < missing] = torch.nan
    return TensorDataset(x, target)


def regressor(**options):
    torch.manual_seed(0)
    return Regressor(metrics={"mae": MeanAbsoluteError(), "rank": SpearmanCorrCoef()}, **options)


def classifier_and_rows(**options):
    torch.manual_seed(0)
    sequences = [(torch.randint(20, (i % 7,)), i % 5 % 3) for i in range(ROWS)]
    return SequenceClassifier(vocab_size=20, num_classes=3, **options).eval(), sequences


def on_rank_zero_alone(sequences):
    return [(ids, -100 if i % 6 else label) for i, (ids, label) in enumerate(sequences)]


def evaluate(ranks=1):
    def trainer(**options):
        return quiet_trainer(devices=ranks, strategy="ddp" if ranks > 1 else "auto", **options)

    scores = {}
    classifier, sequences = classifier_and_rows()
    for size in (1, 7, 64):
        scores[size] = trainer().validate(regressor(), DataLoader(rows(), size), verbose=False)[0]
        loader = DataLoader(sequences, size, collate_fn=pad_collate)
        scores[size] |= trainer().test(classifier, loader, verbose=False)[0]
    two_rows = DataLoader(rows(2, missing=0))
    scores["two rows"] = trainer().validate(regressor(), two_rows, verbose=False)[0]
    scores["predicted"] = torch.cat(
        trainer().predict(regressor(), DataLoader(rows(), batch_size=7))
    )
    ranked, _ = classifier_and_rows(metrics={"auroc": MulticlassAUROC(3)})
    loader = DataLoader(on_rank_zero_alone(sequences), 7, collate_fn=pad_collate)
    scores["auroc"] = trainer().test(ranked, loader, verbose=False)[0]["test/auroc"]
    if ranks > 1:
        by_hand = partial(trainer, use_distributed_sampler=False)
        own = DistributedSampler(rows(), shuffle=False)
        batches = DataLoader(rows(), batch_sampler=BatchSampler(own, 7, drop_last=False))
        scores["own sampler"] = by_hand().validate(regressor(), batches, verbose=False)[0]
        loader = DataLoader(rows(), batch_size=7, sampler=own)
        scores["own predicted"] = torch.cat(by_hand().predict(regressor(), loader))

        class Backwards(BatchSampler):
            def __iter__(self):
                return reversed(list(super().__iter__()))

        loader = DataLoader(rows(), batch_sampler=Backwards(own, 7, drop_last=False))
        with pytest.raises(InputError, match="repeats a row, which cannot be left out"):
            by_hand().validate(regressor(), loader, verbose=False)
    return scores


def evaluate_on_ranks():
    return evaluate(int(os.environ["WORLD_SIZE"]))


@torch.no_grad()
def regression_scores(data):
    x, target = data.tensors
    known = ~target.isnan()
    estimates = regressor()(x)
    truth, output = target[known], estimates[known]
    ranks = [
        spearmanr(t[k], o[k]).statistic
        for t, o, k in zip(target.T, estimates.T, known.T, strict=True)
    ]
    return {
        "val/loss": mean_squared_error(truth, output),
        "val/mae": mean_absolute_error(truth, output),
        "val/rank": sum(ranks) / 2,
        "val/rank/0": ranks[0],
        "val/rank/1": ranks[1],
    }


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_scores_and_predictions_depend_on_neither_batch_size_nor_ranks(ranks, tmp_path):
    results = [evaluate()] if ranks == 1 else run_on_ranks(evaluate_on_ranks, ranks, tmp_path)
    classifier, sequences = classifier_and_rows()
    inputs, labels = pad_collate(sequences)
    logits = classifier(*inputs).detach()
    commonest = labels.mode().values.expand_as(labels)
    expected = regression_scores(rows()) | {
        "test/loss": torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).item(),
        "test/accuracy": accuracy_score(labels, logits.argmax(1)),
        "test/macro_f1": f1_score(labels, logits.argmax(1), average="macro"),
        "test/calibration_error": multiclass_calibration_error(logits.softmax(1), labels, 3).item(),
        "test/constant_accuracy": accuracy_score(labels, commonest),
        "test/constant_macro_f1": f1_score(labels, commonest, average="macro"),
    }
    close = partial(pytest.approx, abs=1e-5)
    for rank, scores in enumerate(results):
        assert [scores[1], scores[7], scores[64]] == [close(expected)] * 3
        assert scores["two rows"] == close(regression_scores(rows(2, missing=0)))
        auroc = roc_auc_score(labels[::6], logits[::6].softmax(1), multi_class="ovr")
        assert scores["auroc"] == close(auroc)
        predicted = regressor()(rows().tensors[0])[rank::ranks]
        torch.testing.assert_close(scores["predicted"], predicted)
        if ranks > 1:
            assert scores["own sampler"] == close(regression_scores(rows()))
            torch.testing.assert_close(scores["own predicted"], predicted)


def test_several_loaders_are_scored_apart_and_their_losses_pooled():
    first, second = rows(30), rows(5, seed=1)
    trainer = quiet_trainer()
    trainer.validate(regressor(), {"a": DataLoader(first, 4), "b": DataLoader(second, 4)})
    both = TensorDataset(*map(torch.cat, zip(first.tensors, second.tensors, strict=True)))
    expected = {"val/loss": regression_scores(both)["val/loss"]}
    for index, data in enumerate((first, second)):
        expected |= {f"{k}/dataloader_idx_{index}": v for k, v in regression_scores(data).items()}
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert logged == pytest.approx(expected, abs=1e-5)


def test_an_all_masked_validation_epoch_is_not_the_best():
    validation = rows(8)

    def blank_second_epoch(trainer, module):
        validation.tensors[1].copy_(rows(8, missing=trainer.current_epoch).tensors[1])

    saver = ModelCheckpoint(monitor="val/loss")
    callbacks = [saver, LambdaCallback(on_train_epoch_start=blank_second_epoch)]
    trainer = quiet_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="every target is masked"):
        trainer.fit(regressor(), DataLoader(rows(), 16), DataLoader(validation, 4))
    assert math.isnan(trainer.callback_metrics["val/loss"])
    assert "epoch=0" in saver.best_model_path


def test_hooks_that_do_not_call_super_lose_nothing():
    calls = []

    class Mixin:
        def on_validation_epoch_end(self):
            calls.append("forgetful")

    class Forgetful(Mixin, Regressor):
        def on_train_epoch_end(self):
            super().on_train_epoch_end()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1

    trainer = quiet_trainer()
    trainer.fit(Forgetful(), DataLoader(rows(), 16), DataLoader(rows(), 16))
    trainer.save_checkpoint("model.ckpt")
    assert {"val/loss", "train/loss_epoch"} <= set(trainer.callback_metrics)
    assert calls == ["forgetful"]
    assert isinstance(Forgetful.load_from_checkpoint("model.ckpt"), Forgetful)


@pytest.mark.parametrize(
    ("cadence", "validations"),
    [
        ({}, 9),
        ({"check_val_every_n_epoch": 3}, 3),
        ({"val_check_interval": 0.5}, 18),
        ({"check_val_every_n_epoch": None, "val_check_interval": 5}, 3),
    ],
)
def test_a_plateau_scheduler_steps_once_for_each_validation_run(cadence, validations):
    never_better = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9, eps=0)
    model = regressor(optimizer=sgd(0.01), lr_scheduler=never_better)
    trainer = quiet_trainer(max_epochs=9, num_sanity_val_steps=2, **cadence)
    trainer.fit(model, DataLoader(rows(8), 4), DataLoader(rows(8), 8))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01 * 0.5 ** (validations - 1)


@pytest.mark.parametrize("validation", [None, []])
def test_a_plateau_scheduler_without_validation_says_so_before_the_first_step(validation):
    trainer = quiet_trainer()
    with pytest.raises(ValueError, match="no validation data"):
        trainer.fit(regressor(lr_scheduler=ReduceLROnPlateau), DataLoader(rows(), 8), validation)
    assert trainer.global_step == 0


@pytest.mark.parametrize(("interval", "halvings"), [("epoch", 2), ("step", 4)])
def test_another_scheduler_steps_at_its_interval(interval, halvings):
    halve = partial(StepLR, step_size=1, gamma=0.5)
    trainer = quiet_trainer(max_epochs=2, limit_val_batches=0)
    model = regressor(learning_rate=1.0, lr_scheduler=halve, lr_scheduler_interval=interval)
    trainer.fit(model, DataLoader(rows(8), 4))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**halvings


def test_forward_batch_serves_training_evaluation_and_prediction():
    class FromDictionaries(Regressor):
        def forward_batch(self, batch):
            return self(batch["x"]), batch["y"], None

    loader = DataLoader([{"x": x, "y": y} for x, y in rows()], batch_size=16)
    model, trainer = FromDictionaries(), quiet_trainer()
    trainer.fit(model, loader, loader)
    x, target = rows().tensors
    torch.testing.assert_close(torch.cat(trainer.predict(model, loader)), model(x))
    expected = (model(x) - target).square().nanmean().item()
    assert trainer.test(model, loader, verbose=False)[0]["test/loss"] == pytest.approx(expected)


def test_metrics_get_probabilities_so_that_small_logits_are_not_taken_for_them():
    x = torch.randn(ROWS, 3)
    model = Regressor(loss=MaskedBCEWithLogitsLoss(), metrics={"accuracy": BinaryAccuracy()})
    rows = TensorDataset(x, (model(x) > 0).float())
    for size in (1, 64):
        scores = quiet_trainer().validate(model, DataLoader(rows, size), verbose=False)[0]
        assert scores["val/accuracy"] == 1


def test_the_learning_rate_rules_any_optimizer_and_a_tuned_one_is_stored():
    class Tunable(Regressor):
        def __init__(self, learning_rate=0.5):
            super().__init__(learning_rate=learning_rate, optimizer=sgd(0.1))

    model, trainer = Tunable(), quiet_trainer()
    model.learning_rate = 0.02  # as the Tuner does
    trainer.fit(model, DataLoader(rows(), 16))
    trainer.save_checkpoint("model.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.02
    assert Tunable.load_from_checkpoint("model.ckpt").learning_rate == 0.02


def test_a_finetuning_callback_thaws_layers_at_its_own_rate():
    class ThawFirstLayer(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=1e-5)

    trainer = quiet_trainer(callbacks=[ThawFirstLayer()])
    trainer.fit(regressor(), DataLoader(rows(), 16))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [1e-3, 1e-5]
