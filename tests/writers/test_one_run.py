"""One run with every logger at once: they agree with each other, with NumPy and with self.log."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_ext import summary
from lightning_ext.callbacks import HistogramSummary, MovingAverageSummary, SummaryCollector
from tests.support.backends import BACKENDS, make_logger, read_back
from tests.support.trainers import quiet_trainer

STEPS_AN_EPOCH = 4


class Accumulates(LightningModule):
    """Counts its own steps, and notes what each one should log."""

    batches_a_step = 2

    def __init__(self, weights, losses):
        super().__init__()
        self.first, self.second = nn.Linear(3, 40), nn.Linear(40, 1)
        self.weights, self.losses = weights, losses

    def training_step(self, batch, index):
        step = self.current_epoch * STEPS_AN_EPOCH + index // self.batches_a_step
        loss = self.second(self.first(batch)).square().mean()
        self.losses.setdefault(step, []).append(loss.item())
        self.log("by_self_log", float(step))
        summary.scalar("by_summary", float(step))
        summary.text("note", f"step {step}")
        summary.image("picture", torch.full((1, 2, 2), step / 255))
        return loss

    def on_train_batch_end(self, *_):
        self.weights[max(self.losses)] = self.first.weight.detach().double().numpy()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(torch.randn(STEPS_AN_EPOCH * self.batches_a_step * 5, 3), batch_size=5)


class HasTwoOptimizers(Accumulates):
    batches_a_step = 1

    def __init__(self, weights, losses):
        super().__init__(weights, losses)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.first, self.second)]


@pytest.mark.parametrize("kind", [Accumulates, HasTwoOptimizers])
def test_all_loggers_agree_through_a_second_fit_and_a_resume(kind, tmp_path):
    loggers = [make_logger(backend, tmp_path) for backend in BACKENDS]
    weights, losses = {}, {}

    def new_trainer(max_epochs):
        return quiet_trainer(
            logger=loggers,
            max_epochs=max_epochs,
            log_every_n_steps=2,
            accumulate_grad_batches=kind.batches_a_step,
            callbacks=[
                MovingAverageSummary(window=2),
                HistogramSummary(every_n_steps=2, bins=8, include=["first.weight"]),
                SummaryCollector(every_n_steps=2),
            ],
        )

    trainer, model = new_trainer(1), kind(weights, losses)
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    trainer.save_checkpoint("two_epochs.ckpt")
    new_trainer(3).fit(kind(weights, losses), ckpt_path="two_epochs.ckpt")

    steps = list(range(1, 3 * STEPS_AN_EPOCH, 2))
    averages = [(step, np.mean(losses[step - 1] + losses[step])) for step in steps]
    for backend, logged in dict(zip(BACKENDS, map(read_back, loggers), strict=True)).items():
        scalars = {name: sorted(points) for name, points in logged.scalars.items()}
        assert scalars["by_self_log"] == scalars["by_summary"] == [(s, s) for s in steps], backend
        np.testing.assert_allclose(scalars["train/loss_avg"], averages, rtol=1e-5, err_msg=backend)
        for series in (logged.histograms["gradients/first.weight"], logged.images["picture"]):
            assert [step for step, _ in series] == steps, backend
        assert all((pixels == step).all() for step, pixels in logged.images["picture"]), backend
        assert {step for step, text in logged.texts["note"] if f"step {step}" in text} == {*steps}
        assert [step for step, _ in logged.histograms["weights/first.weight"]] == steps, backend
        for step, bins in logged.histograms["weights/first.weight"]:
            counts, edges = np.histogram(weights[step], bins=8)
            assert bins.counts.sum() == counts.sum(), backend
            if backend != "comet":  # which has buckets of its own
                np.testing.assert_array_equal(bins.counts, counts, err_msg=backend)
                np.testing.assert_allclose(bins.edges, edges, atol=1e-12, err_msg=backend)
