"""Several losses are logged, weighed, stored and configured by name."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy

from lightning_ext import (
    InputError,
    LossTerms,
    MaskedLossModule,
    MovingAverageSummary,
    ScalarHistory,
    SequenceClassifier,
)
from lightning_ext.cli import main
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedHuberLoss, MaskedL1Loss
from tests.support.devices import as_if_on_accelerator, host_reads
from tests.support.models import sgd
from tests.support.trainers import quiet_trainer

GENERATOR = torch.Generator().manual_seed(0)
X, PRICE = torch.randn(24, 3, generator=GENERATOR), torch.randn(24, generator=GENERATOR)
PRICE[::3] = torch.nan
KIND = torch.arange(24) % 3


class Pricer(MaskedLossModule):
    def __init__(self, **kwargs):
        losses = {"price": MaskedHuberLoss(), "type": MaskedCrossEntropyLoss()}
        super().__init__(**{"loss": losses} | kwargs)
        torch.manual_seed(0)
        self.net = nn.Linear(3, 4)

    def forward(self, x):
        output = self.net(x)
        return {"price": output[:, 0], "type": output[:, 1:]}


def loader(size=5, form=lambda x, price, kind: (x, {"price": price, "type": kind})):
    return DataLoader([form(*row) for row in zip(X, PRICE, KIND, strict=True)], size)


def means(model):
    output, known = model(X), ~PRICE.isnan()
    price = F.huber_loss(output["price"][known], PRICE[known])
    return price.item(), F.cross_entropy(output["type"], KIND).item()


def logged(model, data, **options):
    history = ScalarHistory()
    options = {"accumulate_grad_batches": 5, "log_every_n_steps": 1} | options
    quiet_trainer(callbacks=[MovingAverageSummary(), history], **options).fit(model, data, data)
    return {name: history.latest(name) for name in history.names}


@pytest.mark.parametrize(
    "data", [loader(), loader(form=lambda x, price, kind: {"x": x, "price": price, "type": kind})]
)
def test_each_loss_has_its_own_keys_and_all_stages_share_one_objective(data):
    metrics = {"price": {"mae": MeanAbsoluteError()}, "type": MulticlassAccuracy(3)}
    options = {"loss_weights": {"type": 0.3}, "metrics": metrics, "train_metrics": True}
    model = Pricer(optimizer=sgd(0.0), **options)
    found, (price, kind), output = logged(model, data), means(model), model(X)
    expected = {"train/learning_rate": 0}
    for key in ("train/{}loss", "train/{}loss_epoch", "train/{}loss_avg", "val/{}loss"):
        expected |= {key.format("price/"): price, key.format("type/"): kind}
        expected[key.format("")] = price + 0.3 * kind
    for stage in ("train", "val"):
        expected[f"{stage}/price/mae"] = (output["price"] - PRICE).abs().nanmean().item()
        right = output["type"].argmax(1) == KIND
        expected[f"{stage}/type/MulticlassAccuracy"] = right.float().mean().item()
    assert found.pop("train/elements_per_second") > 0
    found.pop("epoch", None)
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_name_that_no_batch_has_is_left_out_and_warned_about():
    model = Pricer(optimizer=sgd(0.0))
    with pytest.warns(UserWarning, match="'price' had no target|val/price/loss is NaN") as caught:
        found = logged(model, loader(form=lambda x, price, kind: (x, {"type": kind})))
    assert sum("price" in str(warning.message) for warning in caught) == 2
    assert [found["train/loss"], found["val/loss"]] == pytest.approx([means(model)[1]] * 2)
    assert math.isnan(found["val/price/loss"])
    assert "train/price/loss" not in found


def ramp(step):
    return step / 4


@pytest.mark.parametrize("weight", [{0: 0.0, 8: 2.0}, ramp])
def test_a_scheduled_weight_follows_the_step_also_after_loading(weight):
    model, trainer = Pricer(loss_weights={"type": weight}, optimizer=sgd(0.0)), quiet_trainer()
    trainer.fit(model, loader(6), loader())
    trainer.save_checkpoint("model.ckpt")
    price, kind = means(model)
    again = {"loss_weights": {"type": ramp}} if weight is ramp else {}
    restored = Pricer.load_from_checkpoint("model.ckpt", **again)
    scores = [
        trainer.callback_metrics,
        *quiet_trainer().validate(restored, loader(), verbose=False),
    ]
    assert [float(s["val/loss"]) for s in scores] == pytest.approx([price + 0.75 * kind] * 2)


def test_a_weight_can_be_set_while_training():
    class Warming(Pricer):
        def on_train_epoch_start(self):
            self.loss_weights["type"] = 2.0 * self.current_epoch

    model = Warming(optimizer=sgd(0.0))
    price, kind = means(model)
    assert logged(model, loader(), max_epochs=2)["train/loss"] == pytest.approx(price + 2 * kind)


def test_learned_weights_settle_at_each_losss_inverse_and_are_stored():
    weights = {"price": "learned", "type": nn.Parameter(torch.tensor(3.0))}
    model = Pricer(loss_weights=weights, optimizer=sgd(0.5))
    model.net.requires_grad_(False)
    price, kind = means(model)
    trainer = quiet_trainer(max_epochs=30, accumulate_grad_batches=2)
    trainer.fit(model, loader(12))
    trainer.save_checkpoint("model.ckpt")
    learned = dict(Pricer.load_from_checkpoint("model.ckpt").named_parameters())
    assert learned["loss_log_variance_price"].exp().item() == pytest.approx(price, rel=1e-4)
    assert learned["loss_weight_type"].item() == pytest.approx(3 - 15 * kind, rel=1e-4)


def test_terms_of_ones_own_need_no_loss():
    class Autoencoder(MaskedLossModule):
        def __init__(self):
            super().__init__(loss_weights={"error": 1, "size": 0.1}, optimizer=sgd())
            torch.manual_seed(0)
            self.net = nn.Linear(3, 3)

        def forward(self, x):
            return self.net(x)

        def objective_terms(self, output, target, mask):
            error = LossTerms((output - target).square().sum(), target.numel())
            return {"error": error, "size": LossTerms(output.norm(dim=1).sum(), len(output))}

        def loss_counts(self, batch):
            return {"error": batch[1].numel(), "size": len(batch[1])}

    found = [
        logged(Autoencoder(), loader(size, lambda x, *_: (x, x)), accumulate_grad_batches=k)
        for size, k in ((24, 1), (5, 5))
    ]
    assert found[0]["val/loss"] == pytest.approx(found[1]["val/loss"])
    expected = found[0]["val/error/loss"] + 0.1 * found[0]["val/size/loss"]
    assert found[0]["val/loss"] == pytest.approx(expected)


def test_a_sum_of_means_with_a_count_of_one_is_warned_about():
    class Summed(Pricer):
        def training_loss(self, batch):
            return LossTerms(self.loss(self(batch[0])["price"], batch[1]["price"]), 1)

    with pytest.warns(UserWarning, match="count of 1.*dictionary of losses"):
        quiet_trainer(accumulate_grad_batches=2).fit(Summed(loss=MaskedL1Loss()), loader())


def test_a_step_that_logs_nothing_reads_nothing():
    reads = []

    class Watched(Pricer):
        def training_step(self, batch, batch_idx):
            with host_reads() as found:
                outputs = super().training_step(batch, batch_idx)
            reads.append(bool(found))
            return outputs

    losses = {"price": MaskedHuberLoss(), "type": MaskedCrossEntropyLoss([1, 2, 3])}
    with as_if_on_accelerator():
        model = Watched(loss=losses, loss_weights={"type": "learned"})
        quiet_trainer(accumulate_grad_batches=2).fit(model, loader(3))
    assert reads == [False, True] + [False] * 5 + [True]  # the first and last windows are checked


class Configured(MaskedLossModule):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.net = nn.Linear(3, 4)

    forward = Pricer.forward


class Rows(LightningDataModule):
    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


def test_yaml_gives_them_and_the_checkpoint_restores_them():
    Path("run.yaml").write_text(f"""
model:
  class_path: {__name__}.Configured
  init_args:
    loss:
      price: {{class_path: MaskedHuberLoss, init_args: {{delta: 0.5, column_weights: [2]}}}}
      type: {{class_path: MaskedCrossEntropyLoss}}
    loss_weights: {{price: learned, type: {{0: 0, 10: 0.5}}}}
    metrics:
      price:
        mae: {{class_path: torchmetrics.MeanAbsoluteError}}
    lr_scheduler: {{class_path: OneCycleLR, init_args: {{max_lr: 0.1}}}}
data: {{class_path: {__name__}.Rows}}
trainer: {{max_epochs: 2, accelerator: cpu, accumulate_grad_batches: 2}}
""")
    main(["fit", "--config=run.yaml"])
    [path] = Path().rglob("last.ckpt")
    model, stored = MaskedLossModule.load_from_checkpoint(path), torch.load(path)
    assert model.loss["price"].delta == 0.5
    assert model.loss_weights == {"price": "learned", "type": {0: 0, 10: 0.5}}
    assert stored["lr_schedulers"][0]["total_steps"] == stored["global_step"] == 6
    [scores] = quiet_trainer().validate(model, loader(), verbose=False)
    assert scores == pytest.approx(stored["lightning_ext"]["validation_scores"])
    assert "val/price/mae" in scores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": {}}, "need one name or more"),
        ({"loss": {"a/b": MaskedL1Loss()}}, "without a dot or a slash"),
        ({"loss": {"price": nn.L1Loss()}}, "must be a masked loss"),
        ({"loss": None}, "has no loss"),
        ({"loss": MaskedL1Loss(), "loss_weights": {"a": 1}}, "needs a dictionary of losses"),
        ({"loss_weights": {"prize": 1}}, "loss_weights names 'prize'"),
        ({"loss_weights": {"price": -1}}, "weight of 'price' is -1"),
        ({"loss_weights": {"price": "learnt"}}, "weight of 'price' is 'learnt'"),
        ({"metrics": [MeanAbsoluteError()]}, "must say whose they are"),
        ({"metrics": {"mae": MeanAbsoluteError()}}, "metrics names 'mae'"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Pricer(**options)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X, {"prize": PRICE}), "target names 'prize'"),
        ((X, {"price": PRICE}, {"prize": KIND > 0}), "mask names 'prize'"),
        ((X, {"size": PRICE}), "target for 'size', but forward gave"),
    ],
)
def test_a_name_that_does_not_match_is_refused(batch, message):
    model = Pricer(loss={"price": MaskedL1Loss(), "size": MaskedL1Loss()})
    with pytest.raises(InputError, match=message):
        model.training_loss(batch)
    with pytest.raises(InputError, match="A SequenceClassifier has one loss"):
        SequenceClassifier(loss={"price": MaskedL1Loss()})


def test_a_losss_own_key_comes_before_labels_and_all_may_be_absent():
    model = Pricer()
    terms = model.training_loss({"x": X, "labels": KIND.float(), "price": PRICE})
    assert (terms["price"].mean().item(), terms["type"].count) == (
        pytest.approx(means(model)[0]),
        0,
    )
    assert [own.count for own in model.training_loss({"x": X}).values()] == [0, 0]


def test_a_weight_that_a_hook_has_set_is_stored():
    model, trainer = Pricer(loss_weights={"price": 2}), quiet_trainer()
    model.loss_weights["type"] = 0.5
    trainer.fit(model, loader())
    trainer.save_checkpoint("model.ckpt")
    restored = Pricer.load_from_checkpoint("model.ckpt", loss_weights={"price": 3})
    assert restored.loss_weights == {"price": 3, "type": 0.5}


def test_counts_that_go_wrong_later_are_refused_in_a_run_without_epochs():
    class Later(Pricer):
        def forward_batch(self, batch):
            output, target, _ = super().forward_batch(batch)
            return output, target, {"type": target["type"] >= self.global_step}

    with pytest.raises(InputError, match="are not those"):
        quiet_trainer(accumulate_grad_batches=2, max_steps=2).fit(Later(), loader(3))
