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
    ScalarHistory,
    SequenceClassifier,
    SequenceRegressor,
    StepGuard,
    SummaryCollector,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext.cli import main
from lightning_ext.data import pad_collate
from lightning_ext.encoders import CNNEncoder, PretrainedEncoder
from lightning_ext.losses import MaskedHuberLoss
from tests.callbacks.step_guard import models as fragile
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
from tests.support.trainers import ROOT, quiet_trainer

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
# With their own outputs, in the folder "more".
MORE = {
    "plain-cnn": lambda: SequenceClassifier(CNNEncoder(), **SMALL),
    "no-ngrams": lambda: SequenceClassifier(ngrams=False, **SMALL),
    "sized": lambda: SequenceClassifier(vocab_size=400, num_classes=3, **SMALL),
    "gru-ngrams": lambda: SequenceClassifier(ENCODERS["bigru"](), ngrams=True, **SMALL),
    "frozen": lambda: SequenceClassifier(PretrainedEncoder(save_tiny_bert("cold"), freeze=True)),
    "features-default": lambda: SequenceClassifier(**NO_DROPOUT),
    "features-table": lambda: SequenceClassifier(**NO_DROPOUT),
    "measures": lambda: SequenceRegressor(ENCODERS["transformer"](), **NO_DROPOUT),
    "pairs-bag": lambda: SequenceClassifier(ENCODERS["bag"](), **SMALL),
    "numbers-bag": lambda: SequenceRegressor(ENCODERS["bag"](), **SMALL),
    "entities-lstm": lambda: TokenClassifier(ENCODERS["bilstm"](), **SMALL),
    "entities-sized": lambda: TokenClassifier(vocab_size=600, num_classes=5, **SMALL),
}
RUN = "lightning_logs/version_0"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
TOO_LARGE = {"entities-sized"}  # it takes 4 MB, and is stored as "entities" is


def data_for(name):
    """Return the arguments of ``Trainer.fit`` that follow the model."""
    if name == "features-table":  # with gaps, and a channel of categories
        steps = [(row // 4, row % 4) for row in range(96)]
        lines = [
            f"{n},{t},{'' if (n + t) % 5 == 0 else 40 + n % 3 * t},{'xyz'[t % 3]},{n % 3}"
            for n, t in steps
        ]
        Path("steps.csv").write_text("\n".join(["id,time,level,mode,label", *lines]))
        return [FeatureSequenceData("steps.csv", id_column="id", batch_size=8)]
    random, name = np.random.RandomState(0), name.partition("-")[0]
    if name == "regressor":
        x, y = (torch.tensor(random.randn(24, width), dtype=torch.float32) for width in (3, 2))
        return [DataLoader(TensorDataset(x, y.where(y < 1, torch.nan)), 8)] * 2
    if name == "multilabel":
        rows = [(random.randint(9, size=1 + i % 4), random.rand(3).round()) for i in range(24)]
        return [DataLoader(rows, 8, collate_fn=pad_collate)] * 2
    if name in ("features", "measures"):
        arrays = [random.normal(50, 9, (1 + i % 4, 2)) for i in range(24)]
        targets = ["a", "b"] * 12 if name == "features" else np.arange(24) / 2
        return [FeatureSequenceData((arrays, targets), batch_size=8)]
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
    has_features = name.startswith(("features", "measures"))
    inputs = 40 + numbers.view(2, 4, 2) if has_features else numbers[1:9].view(2, 4).long()
    return model.eval()(inputs, lengths)


def train(name, model, epochs, ckpt_path=None):
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[MovingAverageSummary()])
    trainer.fit(model, *data_for(name), ckpt_path=ckpt_path)
    return trainer


def save_checkpoints(folder, models):
    """Save each model after one epoch, with its outputs then and after resuming for two more."""
    folder.mkdir(parents=True)
    outputs = {}
    for name, make in models.items():
        if name in TOO_LARGE:
            continue
        torch.manual_seed(0)
        model, path = make(), folder / f"{name}.ckpt"
        train(name, model, 1).save_checkpoint(path)
        resumed = type(model).load_from_checkpoint(path)
        train(name, resumed, 3, path)
        outputs[name] = {"saved": outputs_of(name, model), "resumed": outputs_of(name, resumed)}
    torch.save(outputs, folder / "outputs.pt")


def stateful_callbacks():
    averages = MovingAverageSummary(decay=0.5), MovingAverageSummary(window=5)
    return [ScalarHistory(), *averages, SummaryCollector(4), StepGuard()]


def guarded_fit(epochs, ckpt_path=None):
    """Fit a plain module on batches of which one holds a NaN."""
    data, options = fragile.batches(24, x=torch.nan), {"max_epochs": epochs, "log_every_n_steps": 4}
    return fragile.train(fragile.Fragile(), data, stateful_callbacks(), ckpt_path, **options)[0]


def states_of(trainer):
    return {c.state_key: c.state_dict() for c in trainer.callbacks if c.state_dict()}


def save_callbacks(folder):
    """Save the callbacks' state, what becomes of it in another epoch, and the guard's batch."""
    trainer = guarded_fit(1)
    trainer.save_checkpoint(folder / "callbacks.ckpt")
    [guard] = (c for c in trainer.callbacks if isinstance(c, StepGuard))
    saved = torch.load(guard.incidents[0].path, weights_only=True)
    saved["message"] = saved["message"].replace(f"{ROOT}/", "")
    torch.save(saved, folder / "bad_batch.pt")
    torch.save(states_of(guarded_fit(2, folder / "callbacks.ckpt")), folder / "later_states.pt")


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
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_checkpoints(target, MODELS | SINCE_FORMAT_2)
        save_checkpoints(target / "more", MORE)
        save_callbacks(target / "more")
        save_run(target)
