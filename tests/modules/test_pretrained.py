from pathlib import Path

import pytest
import torch
import yaml

from lightning_ext import (
    InputError,
    SequenceClassifier,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
    default_callbacks,
)
from lightning_ext.cli import main
from lightning_ext.cli._parser import spelled_out
from lightning_ext.encoders import PretrainedEncoder
from lightning_ext.modules.sequence import _inference
from tests.support.models import labelled_texts, save_tiny_bert, write_csv
from tests.support.trainers import quiet_trainer

ROWS = list(dict(labelled_texts(90)).items())
TEXTS = [text for text, _ in ROWS]


def frozen_job(name, folder):
    encoder = PretrainedEncoder(folder, freeze=True)
    if name == "tagger":
        rows = [(text.split(), [str(len(word) % 2) for word in text.split()]) for text in TEXTS]
        return TokenClassifier(encoder), TokenClassificationData(rows, batch_size=8)
    return SequenceClassifier(encoder, pooling=name), TextClassificationData(ROWS, batch_size=8)


@pytest.mark.parametrize("name", ["mean", "attention", "tagger"])
def test_a_frozen_encoder_runs_once_a_row_with_the_same_result(name, monkeypatch):
    folder, heads, rows_encoded = save_tiny_bert("bert"), [], []
    for room in (_inference._MOST_BYTES, 0):
        monkeypatch.setattr(_inference, "_MOST_BYTES", room)
        torch.manual_seed(0)
        model, data = frozen_job(name, folder)
        rows_encoded.append(sizes := [])
        model.encoder.model.register_forward_hook(lambda _, __, out, s=sizes: s.append(len(out[0])))
        quiet_trainer(max_epochs=3).fit(model, data)
        heads.append(model.head.weight)
        assert not model._cache._rows
    assert sum(rows_encoded[0]) == len(ROWS) <= sum(rows_encoded[1]) / 3
    torch.testing.assert_close(*heads, atol=1e-4, rtol=0)


def test_an_encoder_that_is_thawed_in_a_fit_trains():
    class Thawing(SequenceClassifier):
        def on_train_epoch_start(self):
            self.encoder.requires_grad_(self.current_epoch == 1)

    model = Thawing(PretrainedEncoder(save_tiny_bert("bert"), freeze=True, learning_rate=0.01))
    before = model.encoder.model.embeddings.word_embeddings.weight.clone()
    data, trainer = TextClassificationData(ROWS), quiet_trainer(max_epochs=3)
    trainer.fit(model, data)
    assert not model.encoder.model.embeddings.word_embeddings.weight.equal(before)
    cached = trainer.callback_metrics["val/loss"].item()
    assert trainer.validate(model, data, verbose=False)[0]["val/loss"] == pytest.approx(
        cached, 1e-4
    )


def test_lora_trains_its_adapters_alone_and_survives_a_checkpoint():
    model = SequenceClassifier(PretrainedEncoder(save_tiny_bert("bert"), lora_rank=2))
    before = {name: weight.clone() for name, weight in model.encoder.named_parameters()}
    callbacks = default_callbacks()
    trainer = quiet_trainer(max_epochs=2, callbacks=callbacks)
    trainer.fit(model, TextClassificationData(ROWS, batch_size=8))
    moved = {name for name, w in model.encoder.named_parameters() if not w.equal(before[name])}
    assert moved == {name for name in before if "lora_" in name} != set()
    assert not [finding for c in callbacks for finding in getattr(c, "findings", ())]

    trainer.save_checkpoint("model.ckpt")
    restored = SequenceClassifier.load_from_checkpoint("model.ckpt", trust_checkpoint=False)
    expected = pytest.approx([p.probability for p in model.classify(TEXTS)], abs=1e-6)
    assert [p.probability for p in restored.classify(TEXTS)] == expected
    quiet_trainer(max_epochs=3).fit(restored, TextClassificationData(ROWS), ckpt_path="model.ckpt")
    assert [p.probability for p in restored.classify(TEXTS)] != expected
    with pytest.raises(InputError, match="Drop one"):
        PretrainedEncoder("bert", lora_rank=2, freeze=True)


def test_a_models_name_is_enough_on_the_command_line():
    data = f"--data.train_file={write_csv('train.csv', ROWS)}"
    encoder = ["--model.encoder", save_tiny_bert("bert"), "--model.encoder.max_length=20"]
    main(["fit", data, *encoder, "--trainer.max_epochs=1", "--trainer.accelerator=cpu"])
    model = SequenceClassifier.load_from_checkpoint(
        "lightning_logs/version_0/checkpoints/best.ckpt"
    )
    assert (model.encoder.max_length, model.encoder.learning_rate) == (20, 1e-4)
    settings = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    assert settings["model"]["init_args"]["encoder"]["init_args"]["name"] == "bert"


@pytest.mark.parametrize(
    ("value", "is_name"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("bert-base-uncased", True),
        ("gpt2", True),
        ("RNNEncoder", False),
        ("my.package.Encoder", False),
        ("{class_path: BagEncoder}", False),
        ("null", False),
    ],
)
def test_a_class_is_not_taken_for_a_models_name(value, is_name):
    assert ("PretrainedEncoder" in spelled_out([f"--model.encoder={value}"])[0]) == is_name
