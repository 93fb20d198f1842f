"""Whole runs give the CPU's results."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from lightning_ext import (
    ExactAccumulation,
    GradientFlowCheck,
    HistogramSummary,
    JSONLogger,
    LogFile,
    LossCheck,
    MovingAverageSummary,
    Periodic,
    ScalarHistory,
    ScalarPrinter,
    SequenceClassifier,
    StepGuard,
    SummaryCollector,
    summary,
)
from tests.gpu.setups import SETUPS, loaders, numbers, texts
from tests.support.backends import read_back
from tests.support.models import Regressor, labelled_texts, sgd, write_csv
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.gpu


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4, check_device=False)


def seeded(name):
    shutil.rmtree("bert", ignore_errors=True)
    torch.manual_seed(0)
    return SETUPS[name]()


def whole_life(name, make_trainer, **options):
    """Fit, save the best, resume from it, and predict. Return all that comes of it."""
    model, *data = seeded(name)
    options |= {"accumulate_grad_batches": 2, "enable_checkpointing": True}
    best = ModelCheckpoint(monitor="val/loss", save_on_train_epoch_end=False)
    make_trainer(callbacks=[best], **options).fit(model, *data)
    model, *data = seeded(name)
    trainer = make_trainer(max_epochs=2, **options)
    trainer.fit(model, *data, ckpt_path=best.best_model_path)
    scores = dict(trainer.callback_metrics)
    loader = data[1] if len(data) > 1 else DataLoader([*data[0].val_dataloader()], None)
    return scores, make_trainer(**options).predict(model, loader), list(model.parameters())


@pytest.mark.parametrize("name", SETUPS)
def test_a_model_fits_validates_resumes_and_predicts_as_on_the_cpu(name, gpu):
    assert_close(whole_life(name, gpu.trainer), whole_life(name, quiet_trainer))


@pytest.mark.parametrize("name", ["default", "two heads"])
def test_so_it_does_under_nccl(name, cuda):
    def distributed(**options):
        return cuda.trainer(strategy="ddp", plugins=LightningEnvironment(), **options)

    try:  # the sampler would order the rows in another way
        found = whole_life(name, distributed, use_distributed_sampler=False)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(found, whole_life(name, quiet_trainer))


class Summarising(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Regressor().net

    def training_step(self, batch, batch_idx):
        output, known = self.net(batch[0]), ~batch[1].isnan()
        for record in (summary.scalar, summary.moving_average, summary.histogram):
            record(record.__name__, output, known)
        summary.statistics("output", output)
        errors = (output - batch[1].nan_to_num()).square()
        return (errors * known).sum() / known.sum()

    def configure_optimizers(self):
        return sgd()(self.parameters())


def watched(make_trainer, **options):
    torch.manual_seed(0)
    histograms = HistogramSummary(2, activations=True, updates=True, statistics=["rms"])
    check = GradientFlowCheck(picture_every_n_steps=None)
    callbacks = [ScalarHistory(), ScalarPrinter(), Periodic(LogFile(), 2), MovingAverageSummary()]
    callbacks += [histograms, SummaryCollector(2), check, LossCheck(), StepGuard()]
    callbacks.append(ExactAccumulation(count=lambda batch: (~batch[1].isnan()).sum()))
    options |= {"accumulate_grad_batches": 2, "log_every_n_steps": 2}
    trainer = make_trainer(logger=JSONLogger(), callbacks=callbacks, **options)
    trainer.fit(Summarising(), loaders(numbers(32))[0])
    logged = read_back(trainer.logger)
    totals = {k: [int(bins.counts.sum()) for _, bins in v] for k, v in logged.histograms.items()}
    del logged.scalars["train/elements_per_second"]
    return logged.scalars, totals, len(check.findings)


@pytest.mark.parametrize("deterministic", [False, True])
def test_every_callback_logs_what_it_does_on_the_cpu(deterministic, gpu):
    found = watched(gpu.trainer, deterministic=deterministic)
    assert {"train/loss_avg", "moving_average", "updates/net.0.bias/ratio"} <= found[0].keys()
    assert_close(found, watched(quiet_trainer))


def test_a_bad_step_is_skipped_and_traced_as_on_the_cpu(gpu):
    def fit(make_trainer):
        torch.manual_seed(0)
        model, rows, guard = Regressor(), numbers(16), StepGuard()
        rows[6][0][0] = torch.nan
        with pytest.warns(UserWarning, match="StepGuard"):
            make_trainer(callbacks=[guard]).fit(model, *loaders(rows))
        [incident] = guard.incidents
        assert torch.load(incident.path, weights_only=True)
        return incident.step, incident.rows, model.state_dict()

    assert_close(fit(gpu.trainer), fit(quiet_trainer))


@pytest.mark.parametrize("name", ["default", "tagger"])
def test_a_deterministic_fit_repeats_exactly(name, gpu):
    def fit():
        model, *data = seeded(name)
        gpu.trainer(deterministic=True, callbacks=[HistogramSummary(2)]).fit(model, *data)
        return model.state_dict()

    torch.testing.assert_close(fit(), fit(), rtol=0, atol=0)


def test_cuda_graphs_change_no_logged_value(cuda):
    def fit(prepare):
        torch.manual_seed(0)
        callbacks = [MovingAverageSummary(), HistogramSummary(5), GradientFlowCheck()]
        trainer = cuda.trainer(callbacks=callbacks, log_every_n_steps=5)
        trainer.fit(prepare(Regressor(optimizer=sgd())), *loaders(numbers(40)))
        return dict(trainer.callback_metrics)

    assert_close(fit(lambda model: torch.compile(model, mode="reduce-overhead")), fit(lambda m: m))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_half_precision_learns_with_clipping(precision, cuda):
    trainer = cuda.trainer(precision=precision, gradient_clip_val=1.0, max_epochs=8)
    trainer.fit(SequenceClassifier(), texts(120, batch_size=8))
    assert trainer.callback_metrics["val/accuracy"] > 0.9


def test_the_command_fits_resumes_and_predicts(gpu):
    pytest.importorskip("jsonargparse")
    from lightning_ext.cli import main

    on_device = ["--trainer.accelerator=cuda", "--trainer.devices=1"]
    if not gpu.is_real:
        on_device = [
            f"--trainer.{kind.lower()}={{class_path: tests.support.simulated.{kind}}}"
            for kind in ("Accelerator", "Strategy")
        ]
    rows, best = labelled_texts(30), "lightning_logs/version_0/checkpoints/best.ckpt"
    fit = ["fit", f"--data.train_file={write_csv('rows.csv', rows)}", *on_device]
    main([*fit, "--trainer.max_epochs=1"])
    main([*fit, "--trainer.max_epochs=2", f"--ckpt_path={best}"])
    main(["predict", f"--ckpt_path={best}", "--data.predict_file=rows.csv", *on_device])
    with Path("predictions.csv").open(encoding="utf-8-sig") as file:
        found = [float(row["probability"]) for row in csv.DictReader(file)]
    expected = SequenceClassifier.load_from_checkpoint(best, "cpu").classify([t for t, _ in rows])
    assert_close(found, [answer.probability for answer in expected])
