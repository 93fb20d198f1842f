"""What the watchers add to a step of tiny layers, whose time is all the host's, as on a fast GPU.

It prints the median step with them, over that with as many empty callbacks. Fits take turns.
"""

import logging
import statistics
import tempfile
import time
import warnings
from itertools import pairwise

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from timing import options
from torch import nn
from torch.utils.data import DataLoader

from lightning_ext import JSONLogger, default_callbacks


class Tiny(LightningModule):
    def __init__(self, layers):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))

    def training_step(self, batch):
        x, y = batch
        for layer in self.layers:
            x = x + 0.1 * layer(x)
        return nn.functional.mse_loss(x, y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Clock(Callback):
    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, *_):
        self.starts.append(time.perf_counter())


def median_step(layers, callbacks, steps, settings):
    batches = [(x, x.roll(1, 1)) for x in torch.randn(steps, 16, 8)]
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            callbacks=[clock := Clock(), *callbacks],
            logger=JSONLogger(folder),
            max_epochs=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **settings.trainer_options(),
        ).fit(Tiny(layers), DataLoader(batches, batch_size=None))
    return statistics.median(end - start for start, end in pairwise(clock.starts))


if __name__ == "__main__":
    settings = options(__doc__)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    print("| Layers | Empty callbacks | The watchers | Ratio |\n|---|---|---|---|")
    for layers, steps in ((1, 600), (80, 100)):
        steps, rounds = (4, 1) if settings.quick else (steps, 7)
        sides = (lambda: [Callback() for _ in default_callbacks()]), default_callbacks
        times = [[median_step(layers, s(), steps, settings) for s in sides] for _ in range(rounds)]
        empty, watched = map(statistics.median, zip(*times, strict=True))
        ratio = statistics.median(second / first for first, second in times)
        print(f"| {layers} | {empty * 1e3:.3g} ms | {watched * 1e3:.3g} ms | {ratio:.2f} |")
