"""What ExactAccumulation costs a plain module: time in a step, and batches held at once."""

import logging
import warnings
import weakref

import torch
from lightning.pytorch import LightningModule, Trainer
from timing import median_seconds, options, print_row, time_hooks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_ext import ExactAccumulation

ACCUMULATION = 8


class Tagger(LightningModule):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.net = nn.Sequential(nn.Embedding(1000, width), encoder, nn.Linear(width, 1000))

    def training_step(self, batch):
        logits = self.net(batch["input_ids"])
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def compare(width, settings):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(
        1000, ((2 if settings.quick else 20) * ACCUMULATION * 8, 64), generator=generator
    )
    alive, most, weights, in_hooks = weakref.WeakSet(), {}, {}, []

    def run(exact):
        def collate(chosen):
            labels = torch.stack(chosen)
            alive.add(labels)
            most[exact] = max(most.get(exact, 0), len(alive))
            return {"input_ids": labels.roll(1, 1), "labels": labels}

        model, callbacks = Tagger(width), [ExactAccumulation("labels")] * exact
        for callback in callbacks:
            in_hooks.append(0.0)
            time_hooks(callback, in_hooks)
        Trainer(
            accelerator=settings.device.type,
            devices=1,
            max_epochs=1,
            accumulate_grad_batches=ACCUMULATION,
            callbacks=callbacks,
            barebones=True,
        ).fit(model, DataLoader(rows, 8, collate_fn=collate))
        weights[exact] = list(model.parameters())

    jobs = {"ours": lambda: run(True), "peer": lambda: run(False)}
    seconds = median_seconds(jobs, settings.device, rounds=1 if settings.quick else 5)
    # Every batch has as many labels, so the callback must change nothing.
    torch.testing.assert_close(weights[True], weights[False])
    assert most[True] <= ACCUMULATION, f"{most[True]} batches were held at once"
    print_row(f"A fit of a Transformer of width {width}", "without the callback", *seconds.values())
    hooks = sorted(in_hooks)[len(in_hooks) // 2]
    print(
        f"In its hooks: {hooks / seconds['peer']:.2%}, or {hooks / len(rows) * 8e6:.0f} us a batch."
        f" Batches held at once: {most[True]}, and {most[False]} without it."
    )


if __name__ == "__main__":
    settings = options(__doc__)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for width in (32,) if settings.quick else (32, 128):
        compare(width, settings)
