import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lightning_ext import (
    FeatureSequenceData,
    MaskedLossModule,
    MovingAverageSummary,
    SequenceClassifier,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext.encoders import BagEncoder, PretrainedEncoder
from lightning_ext.losses import MaskedHuberLoss, MaskedLoss
from tests.support.models import (
    ENCODERS,
    OwnClassifier,
    OwnEncoder,
    PlainEncoder,
    Regressor,
    labelled_texts,
    make_encoder,
    write_csv,
)
from tests.support.trainers import quiet_trainer

TEXTS = ["my old fox", "the hammer is a saw", "", "Plums, ünseen"]
REGRESSION = DataLoader([(torch.ones(3), torch.ones(2))])


def saved(model, data=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(model, TextClassificationData(labelled_texts(30)) if data is None else data)
    trainer.save_checkpoint("model.ckpt")
    torch.load("model.ckpt", weights_only=True)
    return "model.ckpt"


def edited(path, /, _class_path=None, **arguments):
    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"].update(arguments)
    if _class_path:
        checkpoint["lightning_ext"]["class_path"] = _class_path
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize("name", [*ENCODERS, "pretrained"])
def test_a_checkpoint_alone_restores_each_encoder(name):
    model = SequenceClassifier(make_encoder(name), pooling="attention", class_weights=[1, 2, 3])
    path = saved(model)
    shutil.rmtree("bert", ignore_errors=True)
    assert SequenceClassifier.load_from_checkpoint(path).classify(TEXTS) == model.classify(TEXTS)


def test_a_subclass_with_its_own_encoder_comes_back_as_itself():
    model = OwnClassifier(np.float32(3), encoder=OwnEncoder(9), pooling="mean")
    restored = SequenceClassifier.load_from_checkpoint(saved(model))
    assert (type(restored), restored.temperature) == (OwnClassifier, 3.0)
    assert restored.classify(TEXTS) == model.classify(TEXTS)


def test_the_vector_file_is_not_needed_again():
    Path("vectors.txt").write_text("the 1 2 3\n")
    model = SequenceClassifier(word_vectors=Path("vectors.txt"), freeze_embedding=True)
    path = saved(model)
    Path("vectors.txt").unlink()
    restored = SequenceClassifier.load_from_checkpoint(path)
    assert restored.classify(TEXTS) == model.classify(TEXTS)
    assert not restored.embedding.weight.requires_grad


def test_a_tagger_and_a_feature_classifier_come_back():
    tagger = TokenClassifier()
    path = saved(tagger, TokenClassificationData([(["a", "Fox"], ["O", "X"])] * 20))
    assert TokenClassifier.load_from_checkpoint(path).tag([TEXTS]) == tagger.tag([TEXTS])

    model, inputs = SequenceClassifier(), (torch.randn(2, 3, 2), torch.tensor([3, 1]))
    arrays = list(np.random.default_rng(0).normal(50, 9, (20, 4, 2)))
    path = saved(model, FeatureSequenceData((arrays, ["a", "b"] * 10)))
    restored = SequenceClassifier.load_from_checkpoint(path).eval()
    assert torch.equal(restored(*inputs), model.eval()(*inputs))
    assert restored.labels == ("a", "b")


def test_loss_optimizer_scheduler_paths_and_tensors_come_back():
    class Local(Regressor):
        def __init__(self, root: Path, mean, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.save_hyperparameters(ignore=["loss"], logger=False)

    options = {
        "loss": MaskedHuberLoss(0.3, reduction="sample_mean"),
        "optimizer": partial(torch.optim.Adam, betas=(0.5, 0.6)),
        "lr_scheduler": partial(StepLR, step_size=7),
    }
    path = saved(Local(Path("here"), torch.ones(2), 11, **options), REGRESSION)
    model = Local.load_from_checkpoint(path)
    configured = model.configure_optimizers()
    assert (model.loss.delta, model.loss.reduction) == (0.3, "sample_mean")
    assert configured["optimizer"].defaults["betas"] == (0.5, 0.6)
    assert configured["lr_scheduler"]["scheduler"].step_size == 7
    assert (model.hparams.root, model.hparams.mean.tolist()) == (Path("here"), [1, 1])
    assert model.net[0].out_features == 11


def test_what_cannot_be_stored_is_asked_for_by_name():
    model = SequenceClassifier(PlainEncoder())
    path = saved(model)
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, encoder=...\)"):
        SequenceClassifier.load_from_checkpoint(path)
    restored = SequenceClassifier.load_from_checkpoint(path, encoder=PlainEncoder())
    assert restored.classify(TEXTS) == model.classify(TEXTS)

    with pytest.raises(ValueError, match="argument loss"):
        Regressor.load_from_checkpoint(saved(Regressor(loss=MaskedLoss(torch.mul)), REGRESSION))
    with pytest.warns(UserWarning, match="argument metrics.*Predictions do not need it"):
        Regressor.load_from_checkpoint(saved(Regressor(metrics=MeanAbsoluteError()), REGRESSION))


WRITES_A_FILE = {"class_path": "logging.FileHandler", "init_args": {"filename": "made"}}


@pytest.mark.parametrize(
    "arguments",
    [
        {"_class_path": "logging.FileHandler", "filename": "made"},
        {"_class_path": "os.mkdir", "path": "made"},
        {"_class_path": "no_such_module.Model"},
        {"loss": WRITES_A_FILE},
        {"hidden": [{"a": WRITES_A_FILE}]},
        {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": WRITES_A_FILE}}},
        {"loss": {"class_path": "torch.optim.SGD"}},
    ],
)
def test_a_class_of_the_wrong_type_is_refused_before_it_is_called(arguments):
    path = edited(saved(Regressor(), REGRESSION), **arguments)
    with pytest.raises(ValueError, match="The checkpoint"):
        MaskedLossModule.load_from_checkpoint(path)
    assert not Path("made").exists()


def test_a_missing_cut_foreign_or_newer_checkpoint_is_explained():
    path = Path(saved(Regressor(), REGRESSION))
    Path("cut.ckpt").write_bytes(path.read_bytes()[:900])
    Path("text.ckpt").write_text("text,label")
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({"path": Path()}, "unsafe.ckpt")
    torch.save(torch.load(path) | {"lightning_ext": {"format_version": 99}}, "newer.ckpt")
    messages = {
        "missing": "cannot be opened",
        "cut": "cut short",
        "text": "not a checkpoint",
        "foreign": "not a checkpoint of a lightning_ext module",
        "unsafe": "unsafe to load",
        "newer": "format version 99.*Upgrade",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            Regressor.load_from_checkpoint(f"{name}.ckpt")


def test_the_shell_of_a_pretrained_encoder_is_never_trained():
    architecture = make_encoder("pretrained")._arguments["architecture"]
    model = SequenceClassifier(PretrainedEncoder("bert", architecture=architecture), num_classes=3)
    with pytest.raises(ValueError, match="no pretrained weights"):
        saved(model)


def test_a_restored_model_never_meets_a_rebuilt_vocabulary():
    model, rows = SequenceClassifier(), labelled_texts(30, seed=5)
    path = saved(model)
    expected = quiet_trainer().test(model, TextClassificationData(test_file=rows), verbose=False)
    other_rows = [("zebra yak", "x"), ("newt", "y")] * 20
    for train_file in (None, other_rows):
        data = TextClassificationData(train_file, test_file=rows)
        assert quiet_trainer().test(SequenceClassifier(), data, path, verbose=False) == expected


def test_a_resumed_fit_ends_with_the_weights_of_an_unbroken_one():
    def fit(stop_after=None, **options):
        torch.manual_seed(0)
        model = SequenceClassifier(dropout=0.0, token_dropout=0.0)
        trainer = quiet_trainer(max_epochs=4, accumulate_grad_batches=3)
        model.on_validation_end = lambda: setattr(
            trainer, "should_stop", trainer.current_epoch == stop_after
        )
        trainer.fit(model, TextClassificationData(labelled_texts(), batch_size=16), **options)
        trainer.save_checkpoint("model.ckpt")
        return model.state_dict()

    unbroken = fit()
    fit(stop_after=1)
    torch.testing.assert_close(fit(ckpt_path="model.ckpt"), unbroken, atol=0, rtol=0)


def test_ddp_spawn_hands_back_a_model_that_it_built():
    model = SequenceClassifier(BagEncoder())
    trainer = quiet_trainer(strategy="ddp_spawn", devices=2, enable_checkpointing=True)
    trainer.fit(model, TextClassificationData(labelled_texts()))
    restored = SequenceClassifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert model.classify(TEXTS) == restored.classify(TEXTS)


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_users_own_cli_opens_a_checkpoint_from_python(subclass_mode):
    model = SequenceClassifier(ENCODERS["bilstm"](), optimizer=partial(torch.optim.SGD, lr=0.1))
    test_file = write_csv("test.csv", labelled_texts(9))
    arguments = ["test", f"--ckpt_path={saved(model)}", f"--data.test_file={test_file}"]
    cli = LightningCLI(
        SequenceClassifier,
        TextClassificationData,
        subclass_mode_model=subclass_mode,
        args=arguments + ["--model=SequenceClassifier"] * subclass_mode,
        trainer_defaults={"accelerator": "cpu"},
        seed_everything_default=False,
    )
    assert cli.model.classify(TEXTS) == model.classify(TEXTS)


@pytest.mark.parametrize("override", [{"num_classes": 5}, {"labels": ["x", "y", "z"]}])
def test_an_argument_that_contradicts_the_weights_is_refused(override):
    with pytest.raises(ValueError, match="but the weights were trained with"):
        SequenceClassifier.load_from_checkpoint(saved(SequenceClassifier()), **override)


def test_starred_arguments_and_layers_sized_by_the_data_come_back():
    class Stacked(SequenceClassifier):
        def __init__(self, *widths):
            super().__init__(BagEncoder())
            self.widths = widths

        def configure_model(self):
            super().configure_model()
            self.extra = torch.nn.Linear(sum(self.widths), len(self.labels))

    restored = Stacked.load_from_checkpoint(saved(Stacked(3, 4)))
    assert restored.extra.weight.shape == (3, 7)


def test_a_run_resumed_with_fewer_steps_an_epoch_still_learns():
    rows = labelled_texts()
    path = saved(SequenceClassifier(), TextClassificationData(rows, batch_size=4))
    model = SequenceClassifier()
    quiet_trainer(max_epochs=4).fit(model, TextClassificationData(rows), ckpt_path=path)
    before = SequenceClassifier.load_from_checkpoint(path).head.weight
    assert (model.head.weight - before).abs().max() > 1e-3


def test_a_checkpoint_of_format_1_predicts_as_it_did_and_resumes():
    path = Path(__file__).parent / "fixtures/classifier-v1.ckpt"
    model = SequenceClassifier.load_from_checkpoint(path)
    when_saved = {"animal": 0.3978024, "fruit": 0.3431324, "tool": 0.2590651}
    assert model.classify(["my old fox is a fox"])[0].probabilities == pytest.approx(
        when_saved, 1e-4
    )
    trainer = quiet_trainer(max_epochs=3, callbacks=[MovingAverageSummary()])
    trainer.fit(model, TextClassificationData(labelled_texts(30), batch_size=8), ckpt_path=path)
    assert trainer.global_step == 12


@pytest.mark.parametrize("device", ["mps", "cuda:3"])
def test_a_checkpoint_from_a_device_that_is_not_here_opens_on_the_cpu(device, monkeypatch):
    model, trainer = Regressor(), quiet_trainer()
    trainer.strategy.connect(model)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    trainer.save_checkpoint("there.ckpt")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    loaded = Regressor.load_from_checkpoint("there.ckpt")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=f"is intact, but.*map_location='{device}'"):
        Regressor.load_from_checkpoint("there.ckpt", map_location=device)
