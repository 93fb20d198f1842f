"""A model in which one row can go wrong in several ways, and the run that never had that row."""

import linecache
import math

import torch
from lightning.pytorch import LightningModule, seed_everything
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.support.trainers import quiet_trainer

BAD_BATCH, BAD_ROW = 7, 5
# What to plant, and the operation, the piece of its line and the words that must be named.
FAULTS = {
    "a NaN input": (("x", math.nan), "linear", "self.body(", "`batch['x']`"),
    "an inf target": (("y", math.inf), "mse_loss", "F.mse_loss", "`batch['y']`"),
    "log of a negative": (("size", -1.0), "log", ".log()", "forward pass"),
    "backward alone": (("gap", 0.0), "sqrt", ".sqrt()", "backward pass"),
    "all masked": (("seen", False), "softmax", ".softmax(", "forward pass"),
}


class Fragile(LightningModule):
    def __init__(self, optimizer=lambda p: torch.optim.AdamW(p, 0.01)):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.scores, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
        self.make_optimizer, self.calls = optimizer, []

    def loss(self, batch):
        h = self.body(batch["x"])
        scores = self.scores(h).masked_fill(~batch["seen"], -math.inf)
        h = h * scores.softmax(-1)
        h = h + batch["size"].log()
        distance = (h.float().square().sum(1, keepdim=True) * batch["gap"]).sqrt()
        return F.mse_loss(self.head(h) + 0.1 * distance, batch["y"])

    def training_step(self, batch, batch_idx):
        self.calls.append(batch_idx)
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class TwoSteps(Fragile):
    """Its first optimizer steps on a loss that no bad row reaches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.noise = False, nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        self.calls.append(batch_idx)
        losses = lambda: self.noise(torch.randn(4, 2)).square().mean(), lambda: self.loss(batch)
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()

    def configure_optimizers(self):
        rest = [p for name, p in self.named_parameters() if not name.startswith("noise")]
        return [self.make_optimizer(self.noise.parameters()), self.make_optimizer(rest)]


def batches(count=12, seed=0, **planted):
    generator, made = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        x = torch.randn(8, 4, generator=generator)
        ones = {name: torch.ones(8, 1) for name in ("size", "gap")}
        made.append({"x": x, "y": x[:, :1] * 2, "seen": torch.ones(8, 8).bool(), **ones})
    for name, value in planted.items():
        made[BAD_BATCH][name][BAD_ROW] = value
    return made


def without_window(data, size=1, batch=BAD_BATCH):
    start = batch // size * size
    return data[:start] + data[start + size :]


def train(model, data, callbacks=(), ckpt_path=None, **options):
    """Return the Trainer, and the weights, the buffers and the optimizers' state."""
    seed_everything(0, verbose=False)
    trainer = quiet_trainer(callbacks=list(callbacks), **options)
    trainer.fit(model, DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
    return trainer, (model.state_dict(), [o.state_dict()["state"] for o in trainer.optimizers])


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def line_of(incident):
    return linecache.getline(incident.file, incident.line)
