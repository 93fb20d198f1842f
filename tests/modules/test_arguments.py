"""Constructor arguments, as users pass them, mean what they say and come back from a checkpoint."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader

from lightning_ext import (
    HistogramSummary,
    InputError,
    MaskedLossModule,
    MovingAverageSummary,
    SequenceClassifier,
    TextClassificationData,
)
from lightning_ext.cli import main
from lightning_ext.encoders import CNNEncoder
from lightning_ext.losses import (
    MaskedCrossEntropyLoss,
    MaskedHuberLoss,
    MaskedLossBase,
    MaskedMSELoss,
)
from tests.support.models import Regressor, labelled_texts, make_encoder
from tests.support.trainers import quiet_trainer

LOADER = DataLoader([(torch.full((2, 3), i / 3), torch.ones(2, 2)) for i in range(3)], None)


def saved(model, data=LOADER, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


def test_numpy_values_give_a_checkpoint_that_loads_safely_and_resumes():
    def make():
        return SequenceClassifier(
            CNNEncoder(np.int64(4), np.array([1, 3])),
            embedding_dim=np.int32(8),
            labels=np.array(["tool", "fruit", "animal"]),
            class_weights=np.array([1.0, 2.0, 3.0]),
            dropout=np.float32(0.25),
            learning_rate=np.logspace(-3, -2, 2)[0],
            optimizer=partial(SGD, momentum=np.float64(0.5)),
            lr_scheduler=partial(MultiStepLR, milestones=np.array([1, 5]), gamma=np.float32(0.5)),
        )

    def data():
        sizes = {"batch_size": np.int64(8), "split_seed": np.int64(1), "max_length": np.int64(9)}
        return TextClassificationData(labelled_texts(30), val_fraction=np.float64(0.2), **sizes)

    def callbacks():
        return [MovingAverageSummary(window=np.int64(5)), HistogramSummary(np.int64(2))]

    model = make()
    path = saved(model, data(), callbacks=callbacks())
    restored = SequenceClassifier.load_from_checkpoint(path)
    assert restored.classify(["my fox"]) == model.classify(["my fox"])
    assert restored.loss.weight.tolist() == [1, 2, 3]
    trainer = quiet_trainer(max_epochs=2, callbacks=callbacks())
    trainer.fit(make(), data(), ckpt_path=path, weights_only=True)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(5e-4)


class Scaled(Regressor):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale


@pytest.mark.parametrize(
    "array", [np.arange(6, dtype=np.float16).reshape(2, 3).T, np.array(["a", "bc"]), np.array(2)]
)
def test_an_array_comes_back_as_an_array(array):
    restored = Scaled.load_from_checkpoint(saved(Scaled(array)))
    np.testing.assert_array_equal(restored.scale, array, strict=True)


class Percent(MaskedHuberLoss):
    def __init__(self, delta=50.0):
        super().__init__(delta / 100)


class SetsItLater(MaskedHuberLoss):
    def __init__(self, delta=50.0):
        super().__init__(delta)
        self.delta = delta / 100


class KeepsNoArgument(MaskedLossBase):
    def __init__(self, root, **kwargs):
        super().__init__(**kwargs)
        self.delta = root**2

    def elementwise(self, input, target):
        return self.delta * (input - target).abs()


def changed_later():
    loss = MaskedHuberLoss(3.0)
    loss.delta = 0.25
    return loss


@pytest.mark.parametrize(
    "make",
    [
        lambda: Percent(25.0),
        lambda: SetsItLater(25.0),
        lambda: KeepsNoArgument(np.float64(0.5), reduction="sample_mean"),
        changed_later,
    ],
)
def test_a_loss_comes_back_with_its_settings(make):
    model = Regressor(loss=make())
    for _ in range(2):
        model = Regressor.load_from_checkpoint(saved(model))
    assert (type(model.loss), model.loss.delta) == (type(make()), 0.25)
    assert model.loss.reduction == make().reduction


@pytest.mark.parametrize("optimizer", [None, SGD])
def test_a_learning_rate_of_zero_moves_nothing(optimizer):
    model = SequenceClassifier(vocab_size=9, num_classes=2, learning_rate=0, optimizer=optimizer)
    before = [parameter.clone() for parameter in model.parameters()]
    batch = (torch.tensor([[1, 2]]), torch.tensor([2])), torch.tensor([1])
    quiet_trainer().fit(model, DataLoader([batch] * 3, None))
    torch.testing.assert_close(list(model.parameters()), before, atol=0, rtol=0)


def without_decay_on_biases(parameters):
    matrices, others = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (1, 0))
    return AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}])


def test_an_optimizer_gets_the_parameters_and_then_the_rates():
    options = {"optimizer": without_decay_on_biases, "learning_rate": 0.5, "num_classes": 2}
    model = SequenceClassifier(make_encoder("pretrained"), **options)
    groups = model.configure_optimizers().param_groups
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert found == {
        p: (1e-4 if name.startswith("encoder") else 0.5, 0.01 if p.ndim > 1 else 0)
        for name, p in model.named_parameters()
    }


def test_a_restored_pretrained_encoder_serves_a_new_model():
    data = TextClassificationData(labelled_texts(30))
    old = SequenceClassifier.load_from_checkpoint(
        saved(SequenceClassifier(make_encoder("pretrained")), data)
    )
    new = SequenceClassifier(old.encoder, labels=["yes", "no"])
    assert new.data_spec.tokenizer == old.data_spec.tokenizer
    assert new.classify(["my fox"])[0].label in ("yes", "no")


class BeforeAdopting(LightningModule):
    def __init__(self, width: int = 2, since_removed: int = 0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return AdamW(self.parameters())


class AfterAdopting(MaskedLossModule):
    def __init__(self, width: int = 2, note: str = ""):
        super().__init__(MaskedMSELoss())
        self.net, self.note = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2)), note

    def forward(self, x):
        return self.net(x)

    def train_dataloader(self):
        return LOADER


def test_a_checkpoint_from_before_the_base_was_adopted_loads_and_resumes():
    old = BeforeAdopting(5)
    Path(saved(old)).rename("old.ckpt")
    loaded = AfterAdopting.load_from_checkpoint("old.ckpt")
    torch.testing.assert_close(loaded.state_dict(), old.state_dict())
    assert AfterAdopting.load_from_checkpoint(saved(loaded)).net[0].out_features == 5

    new = AfterAdopting(5)
    for model in (old, new):
        quiet_trainer(max_epochs=3).fit(model, LOADER, ckpt_path="old.ckpt")
    torch.testing.assert_close(new.state_dict(), old.state_dict())
    with pytest.raises(InputError, match="plain LightningModule's, and lacks the argument scale"):
        Scaled.load_from_checkpoint("old.ckpt")


def test_the_command_resumes_such_a_checkpoint_once_it_is_told_the_class():
    arguments = ["fit", f"--ckpt_path={saved(BeforeAdopting(5))}", "--trainer.max_epochs=2"]
    arguments += ["--trainer.accelerator=cpu", f"--data={__name__}.Rows"]
    with pytest.raises(SystemExit, match="name that class with --model"):
        main(arguments)
    main([*arguments, f"--model={__name__}.AfterAdopting", "--model.note=new"])
    [path] = Path().rglob("last.ckpt")
    model = MaskedLossModule.load_from_checkpoint(path)
    assert (model.note, model.net[0].out_features) == ("new", 5)
    assert torch.load(path)["global_step"] == 6


class Rows(LightningDataModule):
    def train_dataloader(self):
        return LOADER


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("hparams.yaml", "note: filed\nunknown: 1", "filed"),
        ("hparams.csv", "key,value\nnote,filed", "filed"),
        ("hparams.yaml", "{}", "stored"),
    ],
)
def test_hparams_file_replaces_the_arguments_that_it_names(name, text, note):
    path = saved(AfterAdopting(5, "stored"))
    Path(name).write_text(text)
    assert AfterAdopting.load_from_checkpoint(path, hparams_file=name).note == note
    assert AfterAdopting.load_from_checkpoint(path, None, name, note="given").note == "given"
    assert AfterAdopting.load_from_checkpoint(path, hparams_file=None).note == "stored"


@pytest.mark.parametrize("text", [None, "- a list", "a: ["])
def test_a_bad_hparams_file_is_named(text):
    if text is not None:
        Path("hparams.yaml").write_text(text)
    with pytest.raises(InputError, match=r"hparams\.yaml"):
        AfterAdopting.load_from_checkpoint(saved(AfterAdopting()), hparams_file="hparams.yaml")


class FromCounts(MaskedCrossEntropyLoss):
    def __init__(self, weight):
        super().__init__(list(weight))


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaskedCrossEntropyLoss(pd.Series([1.0, 2.0])),
        lambda: MaskedCrossEntropyLoss(range(1, 3)),
        lambda: MaskedCrossEntropyLoss(torch.tensor([0.5, 1.0], requires_grad=True) * 2),
        lambda: FromCounts(count for count in (1.0, 2.0)),
    ],
)
def test_class_weights_of_any_kind_survive_a_copy_and_a_checkpoint(make):
    path = saved(Regressor(loss=copy.deepcopy(make())), DataLoader([(torch.ones(3), 1)]))
    assert Regressor.load_from_checkpoint(path).loss.weight.tolist() == [1, 2]


def test_a_loss_that_its_arguments_cannot_make_again_is_asked_for():
    loss = Percent()
    loss.delta = 5.0
    with pytest.raises(InputError, match="could not store the argument loss"):
        Regressor.load_from_checkpoint(saved(Regressor(loss=loss)))


def test_objects_in_a_hparams_file_are_left_to_the_checkpoint():
    Path("hparams.yaml").write_text("note: !!python/object/apply:os.mkdir [made]")
    path = saved(AfterAdopting(5, "stored"))
    with pytest.warns(UserWarning, match="Ignoring note"):
        assert AfterAdopting.load_from_checkpoint(path, None, "hparams.yaml").note == "stored"
    assert not Path("made").exists()
