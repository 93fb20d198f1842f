"""One network with three heads, each with its own missing labels.

The data is synthetic: listings with a price (70% known), a kind (30%) and a fraud flag (3%). Each
loss is a mean over its own labels in the whole accumulation window, so the rare head learns at the
same pace from micro-batches of 8 as from batches of 128.
"""

import argparse

import torch
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy

from lightning_ext import MaskedLossModule
from lightning_ext.losses import MaskedBCEWithLogitsLoss, MaskedCrossEntropyLoss, MaskedHuberLoss


class Listings(MaskedLossModule):
    def __init__(self):
        super().__init__(
            loss={
                "price": MaskedHuberLoss(),
                "kind": MaskedCrossEntropyLoss(),
                "fraud": MaskedBCEWithLogitsLoss(),
            },
            loss_weights={"kind": 0.3},
            metrics={
                "price": {"mae": MeanAbsoluteError()},
                "kind": {"accuracy": MulticlassAccuracy(3, average="micro")},
                "fraud": {"auroc": BinaryAUROC()},
            },
            learning_rate=0.01,
        )
        self.net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 5))

    def forward(self, x):
        output = self.net(x)
        return {"price": output[:, 0], "kind": output[:, 1:4], "fraud": output[:, 4]}


def listings(count, known):
    x = torch.randn(count, 6)
    price = (2 * x[:, 0] + x[:, 1]).where(torch.rand(count) < known[0], torch.nan)
    kind = x[:, 2:5].argmax(1).where(torch.rand(count) < known[1], -100)
    fraud = (x[:, 5] > x[:, 0]).float().where(torch.rand(count) < known[2], torch.nan)
    return [(x[i], {"price": price[i], "kind": kind[i], "fraud": fraud[i]}) for i in range(count)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    epochs = 2 if parser.parse_args().quick else 5
    seed_everything(0, verbose=False)
    train, val = listings(2560, known=(0.7, 0.3, 0.03)), listings(1000, known=(1, 1, 1))
    for batch_size, steps in (128, 1), (8, 16):
        seed_everything(0, verbose=False)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=steps,
            devices=1,
            enable_model_summary=False,
            **quiet,
        )
        trainer.fit(Listings(), DataLoader(train, batch_size), DataLoader(val, 500))
        names = "val/price/mae", "val/kind/accuracy", "val/fraud/auroc"
        scores = "  ".join(f"{name} {trainer.callback_metrics[name]:.4f}" for name in names)
        print(f"{steps:2} x {batch_size:3} rows:  {scores}")
