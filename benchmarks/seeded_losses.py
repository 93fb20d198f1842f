"""Every step's loss in a few seeded fits, to show that a change leaves the numerics alone.

Save them before the change, and compare after it, on one machine:

    python benchmarks/seeded_losses.py save before.json
    python benchmarks/seeded_losses.py compare before.json
"""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from lightning.pytorch import seed_everything

from lightning_ext import (
    ScalarHistory,
    SequenceClassifier,
    SequenceRegressor,
    TokenClassifier,
    default_callbacks,
)
from lightning_ext.encoders import RNNEncoder, TransformerEncoder

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.released.samples import MODELS, data_for
from tests.support.trainers import quiet_trainer

FITS = {
    "default": SequenceClassifier,
    "default-balanced": lambda: SequenceClassifier(class_weights="balanced"),
    "default-lstm": lambda: SequenceClassifier(RNNEncoder(hidden_size=8)),
    "labels": lambda: SequenceClassifier(task="multilabel"),
    "pairs": SequenceClassifier,
    "numbers": SequenceRegressor,
    "features": SequenceClassifier,
    "measures": lambda: SequenceRegressor(TransformerEncoder(8)),
    "entities": TokenClassifier,
    "regressor": MODELS["regressor"],
}


def losses_of(name, accumulation):
    seed_everything(0, verbose=False)
    history = ScalarHistory(include=["train/loss", "val/loss"])
    options = {"max_epochs": 3, "log_every_n_steps": 1, "accumulate_grad_batches": accumulation}
    trainer = quiet_trainer(callbacks=[history, *default_callbacks()], **options)
    trainer.fit(FITS[name](), *data_for(name))
    return [loss for key in history.names for _, loss in history.history(key)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("file", type=lambda name: Path(name).resolve())
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, Path.cwd())
        os.chdir(scratch)
        losses = {f"{name} x {k}": losses_of(name, k) for name in FITS for k in (1, 3)}
    if options.action == "save":
        options.file.write_text(json.dumps(losses))
        return
    saved = json.loads(options.file.read_text())
    changed = [name for name in saved if saved[name] != losses[name]]
    print(f"{len(saved) - len(changed)} of {len(saved)} fits are identical.", *changed, sep="\n")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
