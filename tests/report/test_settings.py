"""The title, the settings that a run really had, and its epochs."""

from datetime import date
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel, RandomDataset
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset

from lightning_ext import JSONLogger, MovingAverageSummary
from lightning_ext.report import write_report
from lightning_ext.report._run import read_run
from tests.report.runs import page_of, text_of
from tests.support.trainers import ROOT, quiet_trainer


class Scheduled(BoringModel):
    def __init__(self, rate=0.05):
        super().__init__()
        self.rate, self.criterion = rate, torch.nn.CrossEntropyLoss(label_smoothing=0.2)

    def training_step(self, batch, index):
        self.log("seen_epoch", float(self.current_epoch))
        return super().training_step(batch, index)

    def configure_optimizers(self):
        groups = [{"params": [self.layer.weight]}, {"params": [self.layer.bias], "lr": 0.5}]
        optimizer = torch.optim.SGD(groups, self.rate, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def fit(logger, *callbacks, model=None, ckpt_path=None, **options):
    options = {"max_epochs": 3, "limit_train_batches": 4, "limit_val_batches": 0} | options
    trainer = quiet_trainer(logger=logger, callbacks=list(callbacks), **options)
    trainer.fit(model or Scheduled(), BoringDataModule(), ckpt_path=ckpt_path)
    return trainer


def test_any_modules_optimizer_schedule_and_smoothing_are_shown():
    callbacks = LearningRateMonitor(), MovingAverageSummary(window=7)
    text = text_of(page_of(fit(JSONLogger(), *callbacks, log_every_n_steps=1).log_dir))
    today = date.today()
    for words in [
        f"Scheduled on BoringDataModule, {today.day} {today:%b %Y}",
        "optimizer SGD learning_rate 0.05 learning_rate of layer.bias 0.5",
        "schedule StepLR schedule.step_size 1 schedule.gamma 0.5 epochs run 3 of 3",
        "loss.label_smoothing 0.2",
        "smoothing of the loss curve window 7",
        "0.5 as logged in lr-SGD/pg1 peak 0.05, last 0.0125",
    ]:
        assert words in text


def test_without_a_datamodule_the_title_names_the_data_set():
    trainer = quiet_trainer(logger=JSONLogger())
    trainer.fit(BoringModel(), DataLoader(Subset(RandomDataset(32, 8), [0, 1])))
    assert "<h1>BoringModel on RandomDataset, " in page_of(trainer.log_dir)


def test_with_a_csv_logger_the_rate_comes_from_the_checkpoint():
    trainer = fit(CSVLogger("."), enable_checkpointing=True, log_every_n_steps=1)
    assert "learning_rate 0.05 " in text_of(page_of(trainer.log_dir))


@pytest.mark.parametrize("version", [0, 1])
def test_a_resumed_run_shows_the_rate_that_it_restored(version):
    path = fit(JSONLogger(), enable_checkpointing=True).checkpoint_callback.best_model_path
    options = {"ckpt_path": path, "max_epochs": 4, "enable_checkpointing": True}
    trainer = fit(JSONLogger(version=version), model=Scheduled(rate=0.9), **options)
    assert "learning_rate 0.05 " in text_of(page_of(trainer.log_dir))


def test_no_string_of_a_users_callback_is_recorded():
    class Notifier(Callback):
        def __init__(self, hook, every):
            self.hook, self.every = hook, every

    folder = fit(JSONLogger(), Notifier("abc123", 5), max_epochs=1).log_dir
    recorded = Path(folder, "setup.yaml").read_text()
    assert "every: 5" in recorded
    assert "abc123" not in recorded


def test_a_run_of_the_release_shows_its_rate_and_folds_the_trainers_defaults_away(tmp_path):
    run = ROOT / "tests/released/fixtures/format_1/run"
    text = text_of(write_report(run, tmp_path).read_text(encoding="utf-8"))
    shown, folded = text.split("Trainer defaults")
    assert shown.startswith("SequenceClassifier on train.csv, ")
    assert "learning_rate 0.001 epochs run 2 of 2" in shown
    assert ["accelerator cpu" in part for part in (shown, folded)] == [True, False]
    assert ["num_nodes 1" in part for part in (shown, folded)] == [False, True]


@pytest.mark.parametrize(("length", "period"), [(4, 1), (4, 3), (7, 10), (9, 4)])
def test_a_step_gets_its_true_epoch_or_none(length, period):
    trainer = fit(JSONLogger(), limit_train_batches=length, log_every_n_steps=period, max_epochs=5)
    trainer.logger.log_metrics({"test_loss": 1, "epoch": 0}, step=5 * length)
    run = read_run(Path(trainer.log_dir))
    assert all(run.epochs.at(step) in (None, step // length) for step in range(5 * length + 1))
    seen = run.scalars["seen_epoch"]
    assert [run.epochs.at(step) for step in seen.steps] == seen.values.tolist()
