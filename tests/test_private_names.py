"""A Lightning or torch that lacks a private name gives its version and the tested range."""

import re
from importlib.metadata import version

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch.utils.data import DataLoader

from lightning_ext._compat.lightning import closes_window
from tests.support.models import Regressor
from tests.support.trainers import quiet_trainer


def explained(package, name):
    found = re.escape(f"{package} {version(package)}")
    return pytest.raises(RuntimeError, match=rf"{found} lacks.*{name}.*tested with {package} 2\.6")


@pytest.mark.parametrize(
    ("package", "owner", "name"),
    [
        ("lightning", LightningModule, "_apply_batch_transfer_handler"),
        ("lightning", _CheckpointConnector, "restore_model"),
        ("torch", torch, "_foreach_mul_"),
    ],
)
def test_a_fit_explains_a_missing_name(package, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    loader = DataLoader([(torch.ones(3), torch.ones(2))] * 2)
    with explained(package, name):
        quiet_trainer(accumulate_grad_batches=2).fit(Regressor(), loader)


def test_so_does_a_name_that_the_callbacks_read(monkeypatch):
    monkeypatch.delattr(_FitLoop, "_should_accumulate")
    with explained("lightning", "_should_accumulate"):
        closes_window(quiet_trainer())
