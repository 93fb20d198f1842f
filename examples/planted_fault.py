"""A model that trains without an error and never learns, and the check that says why.

The data is synthetic. ``Quantise`` casts to an integer, which cuts the encoder off from the loss.
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_ext import GradientFlowCheck


class Quantise(nn.Module):
    def __init__(self, mended):
        super().__init__()
        self.mended = mended

    def forward(self, x):
        levels = (x * 16).long() / 16
        # The straight-through estimator: the same values, with the gradient of x.
        return x + (levels - x).detach() if self.mended else levels


class Model(LightningModule):
    def __init__(self, mended):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
        self.quantise = Quantise(mended)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.quantise(self.encoder(x)))

    def training_step(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def synthetic_data(rows):
    x = torch.randn(rows, 8)
    return x, (x[:, 0] * x[:, 1] > 0).long()


def train(mended, epochs):
    seed_everything(0, verbose=False)
    model, check = Model(mended), GradientFlowCheck()
    trainer = Trainer(
        callbacks=[check],
        max_epochs=epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(*synthetic_data(2048)), batch_size=64))
    x, y = synthetic_data(1000)
    accuracy = (model(x).argmax(-1) == y).float().mean()
    title = "Mended" if mended else "With the fault"
    print(f"{title}: accuracy {accuracy:.2f}, findings: {[f.kind for f in check.findings]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer epochs")
    epochs = 3 if parser.parse_args().quick else 10
    train(mended=False, epochs=epochs)
    train(mended=True, epochs=epochs)
