"""Three kinds of network on one easy task, with a loss that each test writes itself."""

import linecache

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_ext import LossCheck
from tests.support.trainers import quiet_trainer

ROWS, TIME, WIDTH, CLASSES = 32, 6, 4, 5


class MLP(nn.Module):
    def __init__(self, outputs=CLASSES, mixes=False):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(TIME * WIDTH, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh()
        )
        self.head, self.mixes = nn.Linear(24, outputs), mixes

    def features(self, x):
        if self.mixes:
            return self.body(x.reshape(-1, len(x)).T)  # mixes
        return self.body(x.flatten(1))

    def forward(self, x):
        return self.head(self.features(x))


class LSTM(MLP):
    def __init__(self, outputs=CLASSES, mixes=False):
        super().__init__(outputs)
        self.body = nn.LSTM(WIDTH, 24, batch_first=not mixes)

    def features(self, x):
        return self.body(x)[0][:, -1]  # mixes


class Transformer(MLP):
    def __init__(self, outputs=CLASSES, mixes=False):
        super().__init__(outputs)
        self.embed, self.place = nn.Linear(WIDTH, 24), nn.Parameter(torch.randn(TIME, 24))
        self.body = nn.TransformerEncoderLayer(24, 2, 24, 0.1, batch_first=not mixes)

    def features(self, x):
        return self.body(self.embed(x) + self.place)[:, -1]  # mixes


NETWORKS = {"MLP": MLP, "LSTM": LSTM, "transformer": Transformer}


class Model(LightningModule):
    def __init__(self, net, loss, optimizer=lambda p: torch.optim.Adam(p, 3e-3), **parts):
        super().__init__()
        self.net, self.loss, self.make_optimizer = net, loss, optimizer
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def classes(steps, seed=0):
    """Batches whose class shows in each time step but the last."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (steps, ROWS), generator=generator)
    centres = torch.randn(CLASSES, TIME, WIDTH, generator=torch.Generator().manual_seed(9))
    centres[:, -1] = 0
    return list(
        zip(centres[y] + torch.randn(steps, ROWS, TIME, WIDTH, generator=generator), y, strict=True)
    )


def numbers(steps):
    return [(x, 3 * x[:, -2, 0] - x[:, -3, 1]) for x, _ in classes(steps)]


def findings_of(model, data, callbacks=None, **options):
    """Return the findings of all checks, which by default are a ``LossCheck`` alone."""
    callbacks = callbacks or [LossCheck()]
    quiet_trainer(callbacks=callbacks, **options).fit(model, DataLoader(data, batch_size=None))
    return [finding for callback in callbacks for finding in getattr(callback, "findings", ())]


def line_of(finding):
    return linecache.getline(finding.file, finding.line)
