"""Spikes are found with their rows, healthy runs have none, and the norms are logged."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torchmetrics import SumMetric

from lightning_ext import StepGuard
from tests.callbacks.step_guard.models import (
    Fragile,
    TwoSteps,
    assert_identical,
    batches,
    train,
    without_window,
)
from tests.callbacks.toys import Memory, Scripted, fit, numbers

pytestmark = pytest.mark.filterwarnings("ignore:StepGuard")


def with_outliers(*steps):
    data = batches(80)
    for step in steps:
        data[step]["y"][3] = 500.0
    return data


@pytest.mark.parametrize("model", [Fragile, TwoSteps])
def test_a_spike_is_reported_with_its_row_and_changes_nothing(model):
    _, state = train(model(), with_outliers(50), [guard := StepGuard()], gradient_clip_val=None)
    assert_identical(state, train(model(), with_outliers(50))[1])
    [incident] = guard.incidents
    assert (incident.kind, incident.step, incident.rows) == ("spike", 50, [3])
    assert not incident.skipped


@pytest.mark.parametrize("size", [1, 2])
def test_it_is_skipped_on_request(size):
    data, guard = with_outliers(61), StepGuard(on_spike="skip")
    _, state = train(Fragile(), data, [guard], accumulate_grad_batches=size)
    expected = train(Fragile(), without_window(data, size, 61), accumulate_grad_batches=size)[1]
    assert_identical(state, expected)
    assert [(i.batch_idx, i.rows) for i in guard.incidents] == [(61, [3])]


def test_a_spike_in_the_norm_alone_is_found():
    class Steep(Fragile):
        def loss(self, batch):
            output = self.head(self.body[0](batch["x"]))
            return ((output - output.detach()) * batch["gap"]).mean() + 1

    data, guard = batches(40), StepGuard()
    data[30]["gap"][2] = 1e4
    train(Steep(), data, [guard])
    assert [(i.step, i.rows) for i in guard.incidents] == [(30, [2])]
    assert "gradient norm" in guard.incidents[0].message


def test_earlier_spikes_do_not_hide_later_ones():
    steps = list(range(25, 80, 3))
    data = with_outliers(*steps)
    data[25]["y"][3] = 1e9
    train(Fragile(), data, [guard := StepGuard(on_spike="skip")])
    assert [incident.step for incident in guard.incidents] == steps


class Told(Scripted):
    def training_step(self, batch, batch_idx):
        return self.weight - self.weight.detach() + batch.float().squeeze()


def test_a_lasting_rise_becomes_the_new_level_and_a_loss_may_be_negative():
    guard = StepGuard(on_spike="skip")
    fit(Told(), [guard], numbers([-5] * 30 + [40] * 40 + [900]))
    assert [incident.step for incident in guard.incidents] == [30, 31, 32, 70]


def test_the_history_and_the_counts_survive_a_resume():
    data, saver = numbers([1] * 28 + ["nan", 1]), ModelCheckpoint("saved", "last")
    fit(Told(), [StepGuard(), saver], data, enable_checkpointing=True)
    guard = StepGuard(on_spike="skip")
    logged = fit(Told(), [guard], numbers([1, 99]), ckpt_path="saved/last.ckpt", max_epochs=2)
    assert [incident.step for incident in guard.incidents] == [31]
    assert logged.scalars["step_guard/skipped_steps"] == {30: 1, 31: 2}


class Sloped(Scripted):
    """Each batch is the gradient."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.automatic_optimization = not by_hand

    def training_step(self, batch, batch_idx):
        loss = self.weight * batch.float().squeeze()
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(self.optimizers(), 1.0)
            self.optimizers().step()
        return loss


@pytest.mark.parametrize("algorithm", ["norm", "value", "by hand"])
def test_the_norm_is_logged_before_and_after_clipping_with_the_share_of_clipped_steps(algorithm):
    by_hand = algorithm == "by hand"
    options = {} if by_hand else {"gradient_clip_val": 1, "gradient_clip_algorithm": algorithm}
    data = numbers([0.5, 10, 0.1, 0.25])
    logged = fit(Sloped(by_hand), [StepGuard()], data, log_every_n_steps=2, **options).scalars
    assert logged["step_guard/gradient_norm"] == pytest.approx({1: 10, 3: 0.25})
    assert logged["step_guard/clipped_gradient_norm"] == pytest.approx({1: 1, 3: 0.25})
    assert logged["step_guard/clipped_share"] == {1: 0.5, 3: 0.25}


class Tagger(LightningModule):
    def __init__(self, schedule, reduction):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
        self.schedule, self.reduction = schedule, reduction

    def training_step(self, x):
        return F.cross_entropy(self.net(x), x[:, :3].argmax(1), reduction=self.reduction)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]


@pytest.mark.parametrize(
    ("schedule", "spread", "reduction"),
    [
        (lambda o: lr_scheduler.LinearLR(o, 1e-3, total_iters=500), 0.0, "mean"),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 400), 1.0, "mean"),
        (lambda o: lr_scheduler.StepLR(o, 700), 1.0, "sum"),
    ],
    ids=["warm-up", "restarts and uneven lengths", "a sum over uneven lengths"],
)
def test_a_healthy_run_has_no_spike_in_2000_steps(schedule, spread, reduction):
    lengths = (32 * (spread * torch.randn(2000)).exp()).ceil().int().tolist()
    data, guard = [torch.randn(length, 6) for length in lengths], StepGuard()
    train(Tagger(schedule, reduction), data, [guard], logger=Memory())
    assert not guard.incidents


def test_running_a_step_again_leaves_generators_counters_and_nested_metrics_as_they_were():
    class Schedule:
        steps = 0

    class Stateful(Fragile):
        def __init__(self):
            super().__init__()
            self.noise, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
            self.schedule = Schedule()
            self.kept = {"counts": Counter(), "outputs": defaultdict(list), "rows": SumMetric()}

        def loss(self, batch):
            self.kept["counts"]["steps"] += 1
            self.schedule.steps += 1
            self.kept["outputs"]["train"].append(1)
            self.kept["rows"].update(len(batch["x"]))
            return super().loss(batch) * (
                1 + torch.rand((), generator=self.noise) + self.numpy.random()
            )

    _, state = train(model := Stateful(), with_outliers(50), [guard := StepGuard()])
    assert_identical(state, train(Stateful(), with_outliers(50))[1])
    assert guard.incidents[0].rows == [3]
    counts, outputs, rows = model.kept.values()
    assert (counts["steps"], len(outputs["train"]), rows.compute()) == (80, 80, 640)
    assert model.schedule.steps == 80


def test_a_run_that_started_absurdly_high_still_shows_a_spike():
    fit(Told(), [guard := StepGuard()], numbers([1e4] * 30 + [1] * 150 + [900]))
    assert [incident.step for incident in guard.incidents] == [180]
