"""What each watcher costs: its own time, as a share of the rest of a fit.

Whole fits vary by more than that. With --data (a folder that holds trec/train.csv) the default
classifier trains on TREC, and otherwise on synthetic text.
"""

import logging
import time
import warnings
from unittest import mock

import torch
from accumulation import Tagger
from models import fit, synthetic_rows
from timing import options, time_hooks, timed
from torch.utils.data import DataLoader

from lightning_ext import SequenceClassifier, StepGuard, TextClassificationData, default_callbacks
from lightning_ext.callbacks.step_guard._fit import GuardedFit
from lightning_ext.data import read_labelled_texts


class Transformer(Tagger):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def print_shares(work, make_model, data, settings, epochs):
    """Print a Markdown row, after checking that the weights are those of an unwatched fit."""
    callbacks = default_callbacks()
    seconds = {type(callback): [0.0] for callback in callbacks}
    for callback in callbacks:
        time_hooks(callback, seconds[type(callback)])
    weights = []
    # Through this the guard works inside the optimizer's step and around the hooks.
    with mock.patch.object(GuardedFit, "_safely", timed(GuardedFit._safely, seconds[StepGuard])):
        for chosen in ([], callbacks):
            torch.manual_seed(0)
            model, start = make_model(), time.perf_counter()
            fit(model, data, settings, callbacks=chosen, max_epochs=epochs)
            weights.append(model.state_dict())
    own = [value for [value] in seconds.values()]
    rest = time.perf_counter() - start - sum(own)
    if settings.device.type == "cpu":
        torch.testing.assert_close(*weights, atol=0, rtol=0)
    shares = " | ".join(f"{value / rest:.2%}" for value in (*own, sum(own)))
    print(f"| {work} | {model.global_step} | {rest / model.global_step * 1e3:.3g} ms | {shares} |")


def compare(rows, settings, steps):
    names = [type(callback).__name__ for callback in default_callbacks()]
    print(f"\n| Fit | Steps | A step | {' | '.join(names)} | All |\n{'|---' * (len(names) + 4)}|")
    epochs = 1 if settings.quick else 10
    data = TextClassificationData(rows)
    print_shares("The default classifier", SequenceClassifier, data, settings, epochs)
    tokens = (
        torch.arange(64) * torch.randint(1, 9, (8 * steps, 1)) + torch.randint(1000, (8 * steps, 1))
    ) % 1000
    loader = DataLoader([{"input_ids": row, "labels": row.roll(-1)} for row in tokens], 8)
    print_shares("A Transformer", lambda: Transformer(128), loader, settings, 1)


if __name__ == "__main__":
    settings = options(__doc__)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if settings.data:
        rows = read_labelled_texts(settings.data / "trec" / "train.csv")
    else:
        rows = synthetic_rows(100 if settings.quick else 5000)
    compare(rows, settings, 2 if settings.quick else 600)
