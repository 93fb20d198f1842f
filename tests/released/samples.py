"""What the sample checkpoints were trained on, and the program that saves a new format's.

When the format version rises, run ``python -m tests.released.samples FOLDER`` with a new folder
under ``fixtures``. The old folders stay as they are.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from lightning_ext import (
    FeatureSequenceData,
    MovingAverageSummary,
    SequenceClassifier,
    SequenceRegressor,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext.cli import main
from lightning_ext.data import pad_collate
from lightning_ext.encoders import PretrainedEncoder
from lightning_ext.losses import MaskedHuberLoss
from tests.support.entities import tagged_sentences
from tests.support.jobs import label_file, number_file, pair_file
from tests.support.models import (
    ENCODERS,
    TOPICS,
    OwnClassifier,
    OwnEncoder,
    Regressor,
    labelled_texts,
    save_tiny_bert,
    write_csv,
)
from tests.support.trainers import quiet_trainer

NO_DROPOUT = {"dropout": 0.0, "token_dropout": 0.0}
SMALL = {"embedding_dim": 2, **NO_DROPOUT}
MODELS = {
    "default": lambda: SequenceClassifier(**SMALL),
    **{
        name: lambda make=make: SequenceClassifier(make(), class_weights=[1, 2, 3], **SMALL)
        for name, make in ENCODERS.items()
    },
    "pretrained": lambda: SequenceClassifier(PretrainedEncoder(save_tiny_bert("bert"))),
    "subclass": lambda: OwnClassifier(3.0, encoder=OwnEncoder(), pooling="attention", **SMALL),
    "multilabel": lambda: SequenceClassifier(
        task="multilabel", vocab_size=9, num_classes=3, **SMALL
    ),
    "features": lambda: SequenceClassifier(ENCODERS["bigru"](), **NO_DROPOUT),
    "tagger": lambda: TokenClassifier(ENCODERS["cnn"](), **SMALL),
    "regressor": lambda: Regressor(
        loss=MaskedHuberLoss(0.3),
        optimizer=partial(torch.optim.Adam, lr=0.01),
        lr_scheduler=partial(ReduceLROnPlateau, patience=0, threshold=0.9),
    ),
}
SINCE_FORMAT_2 = {
    "entities": lambda: TokenClassifier(**SMALL),
    "labels": lambda: SequenceClassifier(task="multilabel", class_weights="balanced", **SMALL),
    "numbers": lambda: SequenceRegressor(**SMALL),
    "pairs": lambda: SequenceClassifier(ENCODERS["cnn"](), ngrams=True, **SMALL),
}
RUN = "lightning_logs/version_0"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


def data_for(name):
    """Return the arguments of ``Trainer.fit`` that follow the model."""
    random = np.random.RandomState(0)
    if name == "regressor":
        x, y = (torch.tensor(random.randn(24, width), dtype=torch.float32) for width in (3, 2))
        return [DataLoader(TensorDataset(x, y.where(y < 1, torch.nan)), 8)] * 2
    if name == "multilabel":
        rows = [(random.randint(9, size=1 + i % 4), random.rand(3).round()) for i in range(24)]
        return [DataLoader(rows, 8, collate_fn=pad_collate)] * 2
    if name == "features":
        arrays = [random.normal(50, 9, (1 + i % 4, 2)) for i in range(24)]
        return [FeatureSequenceData((arrays, ["a", "b"] * 12), batch_size=8)]
    if name == "entities":
        return [TokenClassificationData(tagged_sentences(30), batch_size=8)]
    if name == "labels":
        return [TextClassificationData(label_file("rows.csv", 30), batch_size=8)]
    if name == "numbers":
        file = number_file("rows.csv", 30)
        return [TextClassificationData(file, label_column=["price", "weight"], batch_size=8)]
    if name == "pairs":
        return [TextClassificationData(pair_file("rows.csv", 30), text_column=[0, 1], batch_size=8)]
    if name == "tagger":
        kind = {word: topic for topic, words in TOPICS.items() for word in words}
        sentences = [text.split() for text, _ in labelled_texts(30)]
        tagged = [(words, [kind.get(word, "O") for word in words]) for words in sentences]
        return [TokenClassificationData(tagged, batch_size=8)]
    return [TextClassificationData(labelled_texts(30), batch_size=8)]


@torch.no_grad()
def outputs_of(name, model):
    lengths, numbers = torch.tensor([4, 2]), torch.arange(16.0)
    if name == "regressor":
        return model.eval()(numbers[:6].view(2, 3) / 5)
    inputs = 40 + numbers.view(2, 4, 2) if name == "features" else numbers[1:9].view(2, 4).long()
    return model.eval()(inputs, lengths)


def train(name, model, epochs, ckpt_path=None):
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[MovingAverageSummary()])
    trainer.fit(model, *data_for(name), ckpt_path=ckpt_path)
    return trainer


def save_checkpoints(folder):
    """Save each model after one epoch, with its outputs then and after resuming for two more."""
    outputs = {}
    for name, make in (MODELS | SINCE_FORMAT_2).items():
        torch.manual_seed(0)
        model, path = make(), folder / f"{name}.ckpt"
        train(name, model, 1).save_checkpoint(path)
        resumed = type(model).load_from_checkpoint(path)
        train(name, resumed, 3, path)
        outputs[name] = {"saved": outputs_of(name, model), "resumed": outputs_of(name, resumed)}
    torch.save(outputs, folder / "outputs.pt")


def save_run(folder):
    """Save the folder of a two-epoch ``lightning-ext fit``, with its predictions."""
    write_csv("train.csv", labelled_texts(60))
    write_csv("new.csv", labelled_texts(6, seed=1))
    model = ["--model.embedding_dim=2", "--model.dropout=0", "--model.token_dropout=0"]
    options = ["--data.train_file=train.csv", "--data.batch_size=8", "--trainer.logger=false"]
    main(["fit", *model, *options, "--trainer.max_epochs=2", *QUIET])
    best = f"--ckpt_path={RUN}/checkpoints/best.ckpt"
    main(["predict", best, "--data.predict_file=new.csv", *QUIET])
    shutil.copytree(RUN, folder / "run", ignore=shutil.ignore_patterns("report.html", "*.png"))
    for name in ("train.csv", "new.csv", "predictions.csv"):
        shutil.copy(name, folder)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_checkpoints(target)
        save_run(target)
