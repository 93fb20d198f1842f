"""Forecast six pollutants for six hours, from records in which many readings are missing.

Pass one station's file of the Beijing Multi-Site Air Quality data (Song Chen, 2017; UCI data set
501). With no path, it runs on synthetic data. A missing target stays NaN: the loss leaves it out.
"""

import argparse
import csv
import math
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

from lightning_ext import MaskedLossModule, MovingAverageSummary
from lightning_ext.losses import MaskedHuberLoss, masked_l1_loss

POLLUTANTS = ["PM2.5", "PM10", "SO2", "NO2", "CO", "O3"]
WEATHER = ["TEMP", "PRES", "DEWP", "RAIN", "WSPM"]
PAST, AHEAD = 24, 6  # hours


class Forecaster(MaskedLossModule):
    """Predicts the change from the last reading."""

    def __init__(self, features: int, hidden: int = 256):
        super().__init__(
            MaskedHuberLoss(delta=0.1),
            metrics={"mae": MeanAbsoluteError()},
            lr_scheduler=partial(ReduceLROnPlateau, factor=0.3, patience=1),
        )
        self.net = nn.Sequential(
            nn.Flatten(),
            nn.Linear(PAST * features, hidden),
            nn.GELU(),
            nn.Dropout(0.2),
            nn.Linear(hidden, AHEAD * len(POLLUTANTS)),
            nn.Unflatten(1, (AHEAD, len(POLLUTANTS))),
        )

    def forward(self, past):
        return last_reading(past) + self.net(past)


def last_reading(past):
    return past[:, -1:, : len(POLLUTANTS)].expand(-1, AHEAD, -1)


def read(path):
    """Return a row for each hour, with NaN where the file says NA."""
    with path.open(newline="") as file:
        rows = [[row[name] for name in POLLUTANTS + WEATHER] for row in csv.DictReader(file)]
    return torch.tensor([[math.nan if c in ("NA", "") else float(c) for c in row] for row in rows])


def synthetic(hours):
    daily = (torch.arange(hours).unsqueeze(1) * math.tau / 24 + torch.arange(11)).sin()
    series = daily + 0.2 * torch.randn(hours, 11)
    series[hours // 3 : hours // 3 + 50] = math.nan  # the station was down
    return series.masked_fill(torch.rand(hours, 11) < 0.05, math.nan)


def windows(series):
    """Split by time, 70:10:20. Inputs carry the last reading forward, and say where they did."""
    hours = len(series)
    ends = [0, int(0.7 * hours), int(0.8 * hours), hours]
    centred = series - series[: ends[1]].nanmean(0)
    series = centred / centred[: ends[1]].square().nanmean(0).sqrt()
    known, hour = ~series.isnan(), torch.arange(hours).unsqueeze(1)
    carried = series.gather(0, (hour * known).cummax(0).values).nan_to_num()
    clock = hour * math.tau / 24
    inputs = torch.cat([carried, ~known[:, : len(POLLUTANTS)], clock.sin(), clock.cos()], 1)
    for start, end in pairwise(ends):
        now = torch.arange(max(start, PAST), end - AHEAD + 1).unsqueeze(1)
        targets = series[now + torch.arange(AHEAD), : len(POLLUTANTS)]
        yield TensorDataset(inputs[now + torch.arange(-PAST, 0)], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--quick", action="store_true", help="train for three epochs")
    options = parser.parse_args()
    seed_everything(0)
    print(f"Data: {options.path or 'synthetic'}")
    train, val, test = windows(read(options.path) if options.path else synthetic(3000))

    model = Forecaster(features=train.tensors[0].shape[2])
    callbacks = [ModelCheckpoint(monitor="val/loss"), MovingAverageSummary()]
    trainer = Trainer(max_epochs=3 if options.quick else 15, callbacks=callbacks)
    trainer.fit(model, DataLoader(train, 128, shuffle=True), DataLoader(val, 1024))
    scores = trainer.test(model, DataLoader(test, 1024), ckpt_path="best", verbose=False)[0]

    past, targets = test.tensors
    print("Masked MAE on the last fifth, in training standard deviations")
    print(f"  forecast:     {scores['test/mae']:.4f}")
    print(f"  last reading: {masked_l1_loss(last_reading(past), targets):.4f}")
