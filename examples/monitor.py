"""An ordinary Lightning model, watched: a smoothed loss, histograms, and values of its own.

The data is synthetic. With no argument the run is logged to files under ``lightning_logs``.
A config sends the same things to a service, with no change to the model or the callbacks:

    python examples/monitor.py --config examples/monitor_wandb.yaml
    python examples/monitor.py --config examples/monitor_comet.yaml
"""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_ext import summary

CALLBACKS = [
    ("MovingAverageSummary", {"keys": ["train/accuracy"]}),
    ("HistogramSummary", {"every_n_steps": 50, "activations": True, "updates": True}),
    ("SummaryCollector", {"every_n_steps": 10}),
    ("SummaryCollector", {"collection": "heavy", "every_n_epochs": 1}),
    ("GradientFlowCheck", {}),
    ("ScalarPrinter", {"include": ["*_avg", "val/*", "gate/*"]}),
    ("LogFile", {}),
]


class Gate(nn.Module):
    """A plain module, which knows nothing of the Trainer or its loggers."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        opening = self.linear(x).sigmoid()
        summary.moving_average("gate/opening", opening)
        summary.statistics("gate/input", x, which=["rms", "zero_share"])
        summary.histogram("gate/openings", opening, collection="heavy")
        summary.image("gate/by_example", opening, collection="heavy")
        return x * opening


class Classifier(LightningModule):
    def __init__(self, width: int = 64, lr: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), Gate(width), nn.Linear(width, 2))

    def training_step(self, batch):
        x, y = batch
        logits = self.net(x)
        self.log("train/accuracy", (logits.argmax(1) == y).float().mean())
        return F.cross_entropy(logits, y)

    def validation_step(self, batch):
        x, y = batch
        self.log("val/accuracy", (self.net(x).argmax(1) == y).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def synthetic_points(count):
    """Points labelled by whether their first two coordinates have the same sign."""
    x = torch.randn(count, 8)
    return DataLoader(TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), batch_size=32)


class MonitorCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--quick", action="store_true", help="train for one epoch")
        # As the parser's defaults, these are replaced by a config's own list, not added to it.
        callbacks = [
            {"class_path": f"lightning_ext.{name}", "init_args": arguments}
            for name, arguments in CALLBACKS
        ]
        logger = {"class_path": "lightning_ext.JSONLogger"}
        parser.set_defaults({"trainer.callbacks": callbacks, "trainer.logger": logger})


def train():
    defaults = {"max_epochs": 8, "log_every_n_steps": 10, "enable_progress_bar": False}
    cli = MonitorCLI(
        Classifier,
        run=False,
        seed_everything_default=0,
        trainer_defaults=defaults,
        save_config_kwargs={"overwrite": True},
    )
    if cli.config.quick:
        cli.trainer.fit_loop.max_epochs = 1
    cli.trainer.fit(cli.model, synthetic_points(3200), synthetic_points(640))
    return cli.trainer


if __name__ == "__main__":
    train()
