import runpy
import sys

import pytest

from tests.support.backends import read_back
from tests.support.trainers import ROOT


@pytest.mark.parametrize("service", ["wandb", "comet"])
def test_each_config_sends_the_examples_summaries_to_its_service(service, tmp_path, monkeypatch):
    for kind in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    config = ROOT / "examples" / f"monitor_{service}.yaml"
    # W&B's service reads a relative path from the folder of the test that started it.
    folder = [f"--trainer.logger.save_dir={tmp_path}"] if service == "wandb" else []
    monkeypatch.setattr(sys, "argv", ["monitor.py", "--quick", f"--config={config}", *folder])
    trainer = runpy.run_path(str(ROOT / "examples" / "monitor.py"))["train"]()
    logged = read_back(trainer.logger)
    assert {"train/loss_avg", "train/accuracy_avg", "gate/opening"} <= set(logged.scalars)
    assert {"gradients/net.0.weight", "gate/openings"} <= set(logged.histograms)
    assert "gate/by_example" in logged.images
