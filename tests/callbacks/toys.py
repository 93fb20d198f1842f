"""Small modules, and a logger that keeps what it is given."""

from collections import defaultdict

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_ext import summary
from lightning_ext.writers import LoggerAdapter
from tests.support.trainers import quiet_trainer


class Memory(Logger):
    """``scalars[name][step]``, and likewise ``histograms`` and ``images``."""

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.scalars, self.histograms, self.images = (defaultdict(dict) for _ in range(3))
        self.texts = []

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.scalars[name][step] = value

    def log_hyperparams(self, params):
        pass


class MemoryAdapter(LoggerAdapter, logger=Memory):
    def histograms(self, histograms, step):
        for name, found in histograms.items():
            self.logger.histograms[name][step] = found

    def image(self, name, png, step):
        self.logger.images[name][step] = png

    def text(self, name, text, step):
        self.logger.texts.append((step, name, text))

    def table(self, name, columns, rows, step):
        pass


class Regressor(LightningModule):
    def __init__(self, dropout: float = 0.0):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(8, 1)
        self.net = nn.Sequential(*layers)
        self.lr = 0.1

    def forward(self, x):
        output = self.net(x)
        summary.scalar("output/mean", output)
        summary.moving_average("output/smooth", output)
        summary.histogram("output/values", output)
        return output

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class TwoOptimizers(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[i].parameters(), lr=self.lr) for i in (0, 3)]


class Scripted(LightningModule):
    """Each batch is a number, which is its loss. ``step(module, loss)`` gives the outputs."""

    def __init__(self, step=lambda module, loss: loss):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.step = step

    def training_step(self, batch, batch_idx):
        return self.step(self, self.weight * 0 + batch.float().squeeze())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def rows(batches=6, size=4):
    data = torch.randn(batches * size, 5, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(data[:, :4], data[:, 4:]), size)


def numbers(values):
    return DataLoader([float(value) for value in values])


def fit(model, callbacks, data=None, *, val=None, ckpt_path=None, **options):
    """Train, logging on every step unless told otherwise, and return the ``Memory``."""
    options = {"logger": Memory(), "log_every_n_steps": 1} | options
    trainer = quiet_trainer(callbacks=callbacks, **options)
    data = rows() if data is None else data
    trainer.fit(model, data, val, ckpt_path=ckpt_path, weights_only=True)
    return options["logger"]


def assert_histogram_of(found, tensor):
    values = tensor.detach().to_dense().double().numpy()
    counts, edges = np.histogram(values, len(found.counts))
    np.testing.assert_allclose(found.edges, edges, rtol=1e-4, atol=1e-6)
    assert found.counts.tolist() == counts.tolist()
