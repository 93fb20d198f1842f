"""Callbacks must not make the host wait for an accelerator on a step that logs nothing."""

import contextlib

from lightning.pytorch import Callback
from torch import nn

from lightning_ext import (
    HistogramSummary,
    MovingAverageSummary,
    ScalarHistory,
    ScalarPrinter,
    SummaryCollector,
    summary,
)
from lightning_ext.stats import _sample
from tests.callbacks.toys import Regressor, fit, rows
from tests.support.devices import host_reads


class Deep(Regressor):
    def __init__(self, depth):
        super().__init__()
        self.net.extend(nn.Linear(i + 1, i + 2) for i in range(depth))

    def forward(self, x):
        for i, layer in enumerate(self.net):
            x = layer(x)
            summary.scalar(f"scalar {i}", x, x > 0)
            summary.moving_average(f"average {i}", x, x > 0)
            summary.histogram(f"histogram {i}", x, x > 0)
            summary.statistics(f"statistics {i}", x)
        return x[:, :1]


class Enters(Callback):
    """Placed first and last, two of these put each whole step inside ``context``."""

    def __init__(self, stack, context=None):
        self.stack, self.context, self.entered = stack, context, []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self.context:
            self.entered.append(self.stack.enter_context(self.context(batch_idx)))

    def on_train_batch_end(self, *_):
        if not self.context:
            self.stack.close()


def run_inside(context, model, **options):
    histograms = HistogramSummary(3, activations=True, updates=True, scale="log")
    ours = [MovingAverageSummary(keys=["loss"], prog_bar=False), histograms, SummaryCollector(3)]
    with contextlib.ExitStack() as stack:
        first = Enters(stack, context)
        callbacks = [first, ScalarHistory(), ScalarPrinter(), *ours, Enters(stack)]
        logged = fit(model, callbacks, rows(4), log_every_n_steps=3, **options)
    return first.entered, logged


def test_idle_steps_read_nothing_and_logging_steps_read_the_same_at_any_depth(monkeypatch):
    monkeypatch.setattr(_sample, "on_host", lambda tensor: False)
    shallow, deep = (run_inside(lambda _: host_reads(), Deep(depth))[0] for depth in (1, 9))
    assert deep[0] == deep[1] == deep[3] == [] != deep[2]
    assert deep == shallow
