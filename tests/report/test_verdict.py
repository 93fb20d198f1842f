"""What the top of the page says of a run, and where it puts a NaN."""

import math
import re

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ext import HistogramSummary, JSONLogger, MovingAverageSummary, StepGuard
from tests.report.runs import charts_of, new_run, page_of, run_of, text_of
from tests.support.trainers import quiet_trainer

FALLING = [2.0, 1.5, 1.1, 0.8, 0.6, 0.45]
NAN = math.nan

pytestmark = pytest.mark.filterwarnings("ignore:.*(NaN|nan)")


def verdict_of(page):
    return re.search('class="card verdict.*?>(.*?)</p>', page)[1]


@pytest.mark.parametrize(
    ("curves", "words"),
    [
        ({"val/loss": FALLING}, "still improving"),
        ({"val_acc": [0.5, 0.6, 0.7]}, "val_acc rose from 0.6 to 0.7"),
        (
            {"train/loss_epoch": FALLING, "val/loss": [2, 1.4, 1.2, 1.3, 1.5, 1.7]},
            "overfitting since step 29 (epoch 2)",
        ),
        ({"train/loss": [2, 1, 3, 9], "val/loss": [2, 1, 3, 9]}, "worse since step 19 (epoch 1)"),
        ({"val/loss": [2, 1.2, 1.005, 1, 1.01, 1.003]}, "levelled off since step 29 (epoch 2)"),
        ({"val/loss": [0.693, 0.694, 0.692]}, "not improving"),
        ({"val/loss": [2, *np.random.default_rng(0).normal(1, 0.03, 40)]}, "levelled off"),
        ({"val/loss": [-1, -2, -3]}, "still improving"),
        ({"train/loss": FALLING}, "No validation score was logged"),
        ({"loss": np.random.default_rng(0).normal(1, 0.2, 200)}, "has not fallen"),
        ({"train/loss": [1, NAN, 0.5, 0.2], "val/loss": [2, 1, 0.6, 0.3]}, "still improving"),
        ({"train/loss": [1, 0.9, NAN, NAN]}, "dead since some step from 20 to 29"),
        ({"train/loss": [1, 0.9, 0.8], "val/loss": [1, 1, NAN]}, "val/loss is NaN"),
        ({"val/accuracy": [0.6, 0.7], "val/constant_accuracy": [0.7, 0.7]}, "is no better than a"),
        ({"val/mae": [5, 4], "val/constant_mae": [3, 3]}, "model is no better than a constant"),
        ({"val/mae": [5, 2.9], "val/constant_mae": [3, 3]}, "model is hardly better than a"),
        (
            {"val/accuracy": [0.9], "val/constant_accuracy": [0.95]}
            | {"val/macro_f1": [0.75], "val/constant_macro_f1": [0.49]},
            "On one score it is no better",
        ),
        ({"val/entity_f1": [0, 0], "val/loss": [2, 1]}, "model is no better than a constant"),
        (
            {"val/micro_f1": [0.2, 0.4], "val/constant_micro_f1": [0.1, 0.1]}
            | {"val/macro_auroc": [0.5, 0.49]},
            "to 0.4. On one score it is no better than a constant answer: val/macro_auroc",
        ),
    ],
)
def test_the_verdict_says_how_the_run_went(curves, words):
    assert words in verdict_of(page_of(run_of(curves)))


def test_a_constant_answers_score_is_beside_the_models_and_has_no_chart():
    curves = {"val/mae/ozone": [3, 2], "val/constant_mae/ozone": [4, 4], "val/pearson": [0.1, 0.7]}
    page = page_of(run_of(curves))
    references = {c["title"]: c["reference"]["value"] for c in charts_of(page, "curves")}
    assert references == {"val/mae/ozone": 4, "val/pearson": 0}
    assert "val/mae/ozone 2 constant answer: 4" in text_of(page)
    assert "no better" not in text_of(page)


def test_a_constant_far_below_the_curve_does_not_flatten_it():
    curves = {"val/accuracy": [0.85, 0.92], "val/constant_accuracy": [0.02, 0.02]}
    [chart] = charts_of(page_of(run_of(curves)), "curves")
    assert "reference" not in chart
    assert chart["caption"] == "A constant answer gets 0.02."


def test_sparse_labels_are_not_judged_by_their_accuracy():
    curves = {"val/accuracy": [0.95, 0.96], "val/constant_accuracy": [0.96, 0.96]}
    curves |= {"val/micro_f1": [0.3, 0.55], "val/constant_micro_f1": [0.3, 0.3]}
    assert "better than" not in text_of(page_of(run_of(curves)))


def test_the_start_of_overfitting_is_marked_on_the_loss():
    curves = {"train/loss_epoch": FALLING, "val/loss": [2, 1.4, 1.2, 1.3, 1.5, 1.7]}
    [mark] = charts_of(page_of(run_of(curves)), "curves")[0]["marks"]
    assert (mark["step"], mark["label"]) == (29, "overfitting from here")


def test_findings_are_counted_at_the_top_and_listed_in_order():
    writer, folder = new_run()
    for step, loss in enumerate(FALLING):
        writer.scalar("val/loss", loss, step=step)
    writer.text("gradient_flow/findings", "No gradient reaches a.", step=4)
    writer.text("loss_check/findings", "The loss is given probabilities.", step=2)
    page = page_of(folder)
    assert "still improving" in verdict_of(page)
    assert "The checks found 2 problems" in verdict_of(page)
    assert "verdict warning" in page
    sources = re.findall(r"(\w+) reported at step (\d)", text_of(page))
    assert sources == [("LossCheck", "2"), ("GradientFlowCheck", "4")]


class Poisoned(LightningModule):
    """Its batches hold NaN where they are told to. If ``recovers``, those leave no gradient."""

    def __init__(self, bad, recovers=False):
        super().__init__()
        self.net, self.bad, self.recovers = torch.nn.Linear(1, 1), bad, recovers

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        if index in self.bad:
            loss = loss + NAN if self.recovers else loss * NAN
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        output = self.net(batch)
        self.log_dict({"val_loss": output.square().mean(), "val_acc": (output > 9).float().mean()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def page_after(model, *callbacks, batches=100, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = quiet_trainer(
        logger=JSONLogger(), callbacks=list(callbacks), enable_checkpointing=saves, **options
    )
    trainer.fit(model, DataLoader(torch.randn(batches, 1)), DataLoader(torch.randn(2, 1)))
    return page_of(trainer.log_dir)


@pytest.mark.parametrize(
    ("bad", "options", "step"),
    [
        (30, {}, 30),
        (30, {"batches": 50}, 30),
        (70, {}, 70),
        (31, {"accumulate_grad_batches": 4, "log_every_n_steps": 10}, 7),
        (30, {"log_every_n_steps": 1}, 30),
    ],
)
def test_a_run_is_dead_from_the_step_where_nan_began_though_it_was_logged_later(bad, options, step):
    page = page_after(Poisoned([bad]), MovingAverageSummary(), **options)
    assert f"dead since step {step} (epoch 0)" in verdict_of(page)
    assert f"began at step {step} (epoch 0)" in text_of(page)
    marks = charts_of(page, "curves")[0]["marks"]
    assert [(mark["step"], mark["label"]) for mark in marks] == [(step, f"dead since step {step}")]


def test_no_healthy_number_or_histogram_stands_for_a_dead_step():
    callbacks = (
        MovingAverageSummary(),
        HistogramSummary(25),
        ModelCheckpoint(every_n_train_steps=50),
    )
    page = page_after(Poisoned([30]), *callbacks)
    assert "val_acc NaN" in text_of(page)
    assert "train/loss_avg NaN" in text_of(page)
    assert "at step 99 (epoch 0). It was saved after the run had died" in text_of(page)
    for chart in charts_of(page, "distribution"):
        assert [bars[4] for bars in chart["bars"]] == [1, 0, 0, 0]
        assert chart["notes"][-1] == "1 of 1 values are NaN or infinite"


def test_an_average_that_stood_still_while_every_step_was_nan_is_not_shown():
    writer, folder = new_run()
    for step, count in ((49, 20), (99, 70)):
        writer.scalars({"train/loss_avg": 0.5, "train/loss_avg_non_finite": count}, step=step)
    writer.table("val/mistakes", ["input"], [["an arbitrary row"]], step=99)
    text = text_of(page_of(folder))
    assert "dead since step 30:" in text
    assert "train/loss_avg NaN" in text
    assert "arbitrary" not in text


@pytest.mark.parametrize("bad", [30, 99])
def test_a_skipped_step_is_placed_exactly_and_is_no_death(bad):
    page = page_after(Poisoned([bad]), MovingAverageSummary(), StepGuard())
    assert f"began at step {bad} (epoch 0)" in text_of(page)
    assert "dead" not in text_of(page)
    assert "StepGuard skipped 1 step:" in verdict_of(page)


def test_a_run_whose_guard_skips_every_step_is_dead():
    page = page_after(Poisoned(range(30, 100)), StepGuard(), ModelCheckpoint())
    assert "dead since step 30" in verdict_of(page)
    assert "the weights are as they were before" in verdict_of(page)
    assert "after the run had died" not in text_of(page)
    assert text_of(page).count("StepGuard reported at") == 2  # the first skip, and the stop
    assert "9 more like it, up to step 39" in text_of(page)


def test_a_guard_that_only_warns_is_not_said_to_have_kept_the_weights():
    guard = StepGuard(on_non_finite="warn")
    page = page_after(Poisoned([30]), guard, batches=40, log_every_n_steps=1)
    assert "dead since step 30" in verdict_of(page)
    assert "weights" not in verdict_of(page)


def test_a_nan_whose_step_is_unknown_is_not_given_one():
    page = page_after(Poisoned([60], recovers=True), MovingAverageSummary())
    assert "began at some step from 50 to 99" in text_of(page)
    assert "dead" not in text_of(page)
