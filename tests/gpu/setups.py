"""A small model of each kind with its data. None draws random numbers, which differ by device."""

import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lightning_ext import (
    FeatureSequenceData,
    MaskedLossModule,
    PerColumn,
    SequenceClassifier,
    SequenceRegressor,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedHuberLoss
from tests.support.entities import tagged_sentences
from tests.support.jobs import pair_rows
from tests.support.models import ENCODERS, Regressor, labelled_texts, make_encoder, sgd

STEADY = {"dropout": 0.0, "token_dropout": 0.0, "optimizer": sgd()}


def texts(count=12, batch_size=4):
    rows = labelled_texts(count)
    return TextClassificationData(rows, rows, batch_size=batch_size)


def loaders(rows):
    return DataLoader(rows, 4), DataLoader(rows, 4)


def numbers(count=12):
    """Return rows for a `Regressor`, with some targets missing."""
    targets = torch.randn(count, 2).where(torch.rand(count, 2) < 0.8, torch.nan)
    return list(zip(torch.randn(count, 3), targets, strict=True))


class TwoHeads(MaskedLossModule):
    def __init__(self):
        losses = {"size": MaskedHuberLoss(), "kind": MaskedCrossEntropyLoss([1.0, 2.0, 3.0])}
        super().__init__(losses, loss_weights={"kind": "learned"}, optimizer=sgd())
        self.net = torch.nn.Linear(3, 5)

    def forward(self, x):
        return dict(zip(("size", "kind"), self.net(x).split([2, 3], dim=1), strict=True))


def _classifier(encoder=None, **options):
    def make(count=12):
        built = encoder and make_encoder(encoder)
        for module in built.modules() if built else ():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return SequenceClassifier(built, **STEADY, **options), texts(count)

    return make


def _tagger(count=12):
    words = [text.split() for text, _ in labelled_texts(count)]
    rows = [(row, ["long" if len(word) > 3 else "short" for word in row]) for row in words]
    data = TokenClassificationData(rows, rows, batch_size=4)
    return TokenClassifier(ENCODERS["bigru"](), **STEADY), data


def _entities(count=12):
    rows = tagged_sentences(count)
    return TokenClassifier(**STEADY), TokenClassificationData(rows, rows, batch_size=4)


def _features(count=12):
    rows = [(torch.randn(2 + i % 4, 3).numpy(), str(i % 2)) for i in range(count)]
    model = SequenceClassifier(ENCODERS["cnn"](), **STEADY)
    return model, FeatureSequenceData(rows, rows, batch_size=4)


def _multilabel(count=12):
    inputs = zip(torch.randint(9, (count, 5)), torch.randint(6, (count,)), strict=True)
    rows = list(zip(inputs, torch.rand(count, 3).round(), strict=True))
    sizes = {"vocab_size": 9, "num_classes": 3}
    model = SequenceClassifier(ENCODERS["bag"](), task="multilabel", **sizes, **STEADY)
    return model, *loaders(rows)


def _estimator(count=12):
    rows = [(*row[:2], 900.0 + i % 3) for i, row in enumerate(pair_rows(count))]
    data = TextClassificationData(rows, rows, text_column=[0, 1], batch_size=4)
    return SequenceRegressor(**STEADY), data


def _regressor(count=12):
    metrics = {"mae": MeanAbsoluteError(), "each": PerColumn(MeanAbsoluteError())}
    return Regressor(metrics=metrics, optimizer=sgd()), *loaders(numbers(count))


def _two_heads(count=12):
    rows = [(x, {"size": y, "kind": i % 3}) for i, (x, y) in enumerate(numbers(count))]
    return TwoHeads(), *loaders(rows)


SETUPS = {
    "default": _classifier(),
    "bag": _classifier("bag", pooling="first", class_weights=[1.0, 2.0, 3.0]),
    "lstm": _classifier("lstm", pooling="attention"),
    "bilstm": _classifier("bilstm", pooling="last"),
    "transformer": _classifier("transformer", pooling="mean"),
    "pretrained": _classifier("pretrained"),
    "tagger": _tagger,
    "entities": _entities,
    "features": _features,
    "multilabel": _multilabel,
    "numbers for pairs": _estimator,
    "regressor": _regressor,
    "two heads": _two_heads,
}
"""Each takes the number of rows, and returns the arguments of ``Trainer.fit``."""
