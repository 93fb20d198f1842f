"""A fault is planted in one function of the watchers after another, on one rank of two."""

import os
import random
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from inspect import CO_GENERATOR
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

from lightning_ext import HistogramSummary, MovingAverageSummary, StepGuard, default_callbacks
from lightning_ext._training.ranks import gather_all
from tests.callbacks.toys import Regressor, fit, rows
from tests.support.trainers import ROOT, run_on_ranks

WATCHERS = str(ROOT / "lightning_ext" / "callbacks") + os.sep
SAMPLED = 6
TWO = {"devices": 2, "strategy": "ddp"}
# What catches the faults, and what sees no model.
SPARED = {
    *("guarded", "_safely", "_attempt", "_admits", "_sums", "action", "_skips"),
    *("_on_backward", "_look"),
    *("_trace.py", "_watcher.py", "_meetings.py", "_may_meet", "setup", "state_key", "teardown"),
    *("state_dict", "state"),
}
# Those around which the ranks meet, or that run inside the user's step.
ALWAYS = {"share", "undo", "investigate", "_explain", "_describe", "_record", "_publish", "_act"}


@contextmanager
def faulty(function=None, call=0):
    """Count the calls of the watchers' functions, and fail at one."""
    calls = Counter()

    def on_call(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(WATCHERS) or code.co_flags & CO_GENERATOR:
            return
        name = code.co_filename.removeprefix(WATCHERS), code.co_name, code.co_firstlineno
        if not SPARED & {name[0].rpartition(os.sep)[2], name[1]} and "<" not in name[1]:
            calls[name] += 1
            if name == function and calls[name] == call:
                raise ZeroDivisionError("planted")

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield calls
    finally:
        sys.settrace(before)


def outcome(function=None, call=0, bad=False, **options):
    data = rows(12)
    if bad:
        data.dataset.tensors[0][27] = torch.nan
    watchers = [HistogramSummary(activations=True, updates=True), *default_callbacks()]
    del watchers[2]
    callbacks, model = [*watchers, ModelCheckpoint("saved")], Regressor()
    options |= {"enable_checkpointing": True, "gradient_clip_val": 1, "log_every_n_steps": 3}
    with warnings.catch_warnings(record=True) as caught, faulty(function, call) as calls:
        warnings.simplefilter("always")
        fit(model, callbacks, data, val=rows(2), max_epochs=2, **options)
    failures = [str(w.message) for w in caught if "has failed, and is off" in str(w.message)]
    return torch.cat([p.detach().flatten() for p in model.parameters()]), failures, calls


def on_each_rank():
    expected, _, healthy = outcome(**TWO)
    rank, draw, results = torch.distributed.get_rank(), random.Random(0), []
    for bad, own in ((False, healthy), (True, outcome(bad=True, **TWO)[2] - healthy)):
        calls = gather_all(own)
        known = [(culprit, function) for culprit in (0, 1) for function in sorted(calls[culprit])]
        always = [pair for pair in known if pair[1][1] in ALWAYS and draw.random() < 0.6]
        for culprit, function in [*always, *draw.sample(known, SAMPLED)]:
            call = draw.randint(1, calls[culprit][function])
            weights, failures, _ = outcome(function if rank == culprit else None, call, bad, **TWO)
            results.append((function, None if bad else expected, weights, failures))
    # Rank 0 alone writes an incident, between the ranks' last exchange and the stop.
    stops = {"callbacks": [StepGuard("stop")], "data": rows(12), **TWO}
    stops["data"].dataset.tensors[0][27] = torch.nan
    writer = mock.patch("lightning_ext.callbacks.step_guard._callback.write_finding", None)
    with nullcontext() if rank else writer:
        fit(model := Regressor(), **stops)
    return results, model.global_step


def test_the_fit_goes_on_and_the_ranks_keep_the_same_weights(tmp_path):
    (first, steps), (second, other_steps) = run_on_ranks(on_each_rank, 2, tmp_path)
    assert steps == other_steps == 6
    for (function, expected, weights, _), other in zip(first, second, strict=True):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": str(function)}
        torch.testing.assert_close(weights, other[2], **exactly)
        if expected is not None:
            torch.testing.assert_close(weights, expected, **exactly)
    warned = "\n".join(message for result in first for message in result[3])
    assert "rank 1 had ZeroDivisionError: planted" in warned


def test_no_monitor_goes_by_the_last_value_of_an_average_that_has_failed(monkeypatch):
    part = "lightning_ext.callbacks._moving_average.total_and_count"
    breaks = LambdaCallback(on_train_epoch_end=lambda *_: monkeypatch.setattr(part, None))
    callbacks = [MovingAverageSummary(), breaks, EarlyStopping("train/loss_avg", patience=1)]
    with (
        pytest.warns(UserWarning, match="has failed"),
        pytest.raises(RuntimeError, match="train/loss_avg` which is not available"),
    ):
        fit(model := Regressor(), callbacks, max_epochs=5)
    assert "train/loss_avg" not in model.trainer.progress_bar_metrics
