from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ext import HistogramSummary, MovingAverageSummary, ScalarHistory, SummaryCollector
from lightning_ext._migrations import stamp
from lightning_ext._utils.errors import InputError
from tests.callbacks.test_listening import Talkative
from tests.callbacks.toys import Regressor, fit, rows

FIXTURE = Path(__file__).parent / "fixtures" / "states-v1.pt"


def stateful():
    averages = MovingAverageSummary(decay=0.5), MovingAverageSummary(window=5)
    return [ScalarHistory(), *averages, SummaryCollector(4)]


def series(logged, after=-1):
    found = {(n, step): v for n, points in logged.scalars.items() for step, v in points.items()}
    for name, points in logged.histograms.items():
        found |= {(name, step): (h.sum, h.counts.tolist()) for step, h in points.items()}
    return {key: value for key, value in found.items() if key[1] > after}


def run(model, data, saver=None, **options):
    callbacks = [*stateful(), HistogramSummary(4, updates=True), *([saver] if saver else [])]
    options |= {"log_every_n_steps": 4, "enable_checkpointing": bool(saver)}
    return fit(model, callbacks, data, **options), callbacks[0]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_run_stopped_after_an_epoch_resumes_with_the_same_series(accumulation):
    data, options = rows(5 * accumulation), {"accumulate_grad_batches": accumulation}
    whole, history = run(Talkative(), data, max_epochs=3, **options)
    saver = ModelCheckpoint("saved")
    first, _ = run(Talkative(), data, saver, max_epochs=1, **options)
    rest, resumed = run(Talkative(), data, max_epochs=3, ckpt_path=saver.best_model_path, **options)
    assert series(first) | series(rest) == series(whole)
    assert resumed.state_dict() == history.state_dict()


@pytest.mark.filterwarnings("ignore:You're resuming")
def test_a_run_resumed_between_logging_steps_in_mid_epoch_logs_the_same_series():
    # Lightning starts a loader afresh, so all batches are alike.
    data = DataLoader(list(rows(1)) * 12, batch_size=None)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=6, save_top_k=-1)
    whole, _ = run(Regressor(), data, saver)
    rest, _ = run(Regressor(), data, ckpt_path="saved/step=6.ckpt")
    assert series(rest) == series(whole, after=5)


def test_state_from_the_first_format_still_opens():
    stored, callbacks = torch.load(FIXTURE, weights_only=True), stateful()
    for callback in callbacks:
        callback.load_state_dict(stored[callback.state_key])
        assert callback.state_dict() == stored[callback.state_key] | stamp("checkpoint")
    assert [step for step, _ in callbacks[0].history("train/loss_avg")] == list(range(6))


@pytest.mark.parametrize("callback", stateful(), ids=lambda callback: type(callback).__name__)
def test_state_from_a_newer_release_is_refused(callback):
    with pytest.raises(InputError, match="Upgrade"):
        callback.load_state_dict(callback.state_dict() | {"format_version": 99})
