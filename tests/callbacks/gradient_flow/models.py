"""Three small networks with a place to plant a fault, and a way to train them under the check."""

import inspect
import warnings

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, GradientFlowWarning
from tests.support.trainers import quiet_trainer

BODIES = ["mlp", "lstm", "transformer"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def make_body(kind):
    if kind == "mlp":
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    if kind == "lstm":
        return Recurrent()
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x if self.function is None else self.function(x)


class Net(LightningModule):
    """body -> neck -> head. ``neck`` is a function, and ``optimizer`` takes the module."""

    def __init__(self, body="mlp", neck=None, optimizer=None):
        super().__init__()
        self.body = make_body(body)
        self.neck = Apply(neck)
        self.head = nn.Linear(8, 3)
        self.make_optimizer = optimizer

    def features(self, x):
        return self.neck(self.body(x))

    def forward(self, x):
        return self.head(self.features(x)).mean(1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        # Honest cuts, none of which may be blamed.
        self.seen = (logits.argmax(-1) == y).float().mean().item(), loss.detach()
        return loss

    def configure_optimizers(self):
        if self.make_optimizer is not None:
            return self.make_optimizer(self)
        return torch.optim.Adam(self.parameters(), lr=0.01)


def batches(count, size=6):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, 4, 8, generator=generator),
            torch.randint(3, (size,), generator=generator),
        )
        for _ in range(count)
    ]


def fit(model, steps=8, check=None, data=None, callbacks=(), **options):
    """Train, and return the findings, which must be the warnings too."""
    check = check or GradientFlowCheck()
    trainer = quiet_trainer(callbacks=[check, *callbacks], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, torch.utils.data.DataLoader(data or batches(steps), batch_size=None))
    warned = [str(w.message) for w in caught if w.category is GradientFlowWarning]
    assert warned == [f"GradientFlowCheck: {finding}" for finding in check.findings]
    return check.findings


def names(model, *prefixes):
    return [name for name, _ in model.named_parameters() if name.startswith(prefixes)]


def blamed_line(code):
    """Return the file and the number of the line that ends with ``# here``."""
    lines, first = inspect.getsourcelines(code)
    [offset] = [i for i, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return inspect.getsourcefile(code), first + offset
