"""What must hold for each task: the command, resuming, accumulation and several ranks."""

import csv
import os
import random
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ext import SequenceClassifier, SequenceRegressor, TextClassificationData
from lightning_ext.cli import main
from lightning_ext.modules import MaskedLossModule
from tests.support.jobs import label_file, number_file, pair_file
from tests.support.models import labelled_texts, sgd, write_csv
from tests.support.trainers import quiet_trainer, run_on_ranks

RUN = Path("lightning_logs/version_0")
BEST = f"--ckpt_path={RUN}/checkpoints/best.ckpt"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
JOBS = {
    "labels": (label_file, SequenceClassifier, {"task": "multilabel"}, {}),
    "numbers": (number_file, SequenceRegressor, {}, {"label_column": ["price", "weight"]}),
    "pairs": (pair_file, SequenceClassifier, {}, {"text_column": ["first", "second"]}),
}
each_job = pytest.mark.parametrize("name", JOBS)


def flags_of(name, count=200):
    write, cls, model, data = JOBS[name]
    flags = [f"--model={cls.__name__}", f"--data.train_file={write('train.csv', count)}"]
    flags += [f"--model.{key}={value}" for key, value in model.items()]
    return flags + [f"--data.{key}={value}" for key, value in data.items()]


@each_job
def test_the_command_fits_tests_and_predicts(name, capsys):
    main(["fit", *flags_of(name), "--trainer.max_epochs=6", *QUIET])
    out, err = capsys.readouterr()
    assert re.search(r"Baseline: +a constant answer gets val/\w+ \d", out)
    assert err == ""
    assert "mistakes" in (RUN / "report.html").read_text().lower()
    new = JOBS[name][0]("new.csv", 20, seed=1)
    main(["test", BEST, f"--data.test_file={new}", *QUIET])
    main(["predict", BEST, f"--data.predict_file={new}", *QUIET])

    with Path("predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    model = MaskedLossModule.load_from_checkpoint(BEST.partition("=")[2])
    assert len(rows) == 20
    for row in rows:
        if name == "numbers":
            [expected] = model.estimate([row["text"]])
            assert {column: float(row[column]) for column in expected} == pytest.approx(
                expected, 1e-4
            )
        elif name == "labels":
            assert row["labels"] == ", ".join(model.classify([row["text"]])[0].labels)
        else:
            [answer] = model.classify([(row["text"], row["second_text"])])
            assert float(row["probability"]) == pytest.approx(answer.probability, abs=1e-5)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_a_model_that_has_learnt_nothing_is_said_to_be_no_better_than_a_constant(task, capsys):
    rng = random.Random(0)
    target = rng.random if task == "regression" else lambda: rng.choice("aaaab")
    train, val = ([(text, target()) for text, _ in labelled_texts(n, n)] for n in (200, 400))
    files = (
        f"--data.train_file={write_csv('t.csv', train)}",
        f"--data.val_file={write_csv('v.csv', val)}",
    )
    model = "--model=SequenceRegressor" if task == "regression" else f"--model.task={task}"
    main(["fit", model, *files, "--trainer.max_epochs=2", *QUIET])
    assert re.search("(no|hardly) better than a constant answer", capsys.readouterr().err)


def fit(name, *, batch_size=8, ckpt_path=None, steady=False, **options):
    write, cls, model, data = JOBS[name]
    torch.manual_seed(0)
    if steady:
        model = model | {"dropout": 0.0, "token_dropout": 0.0, "optimizer": sgd(0.02)}
    files = [write(f"{n}-{os.getpid()}.csv", n) for n in (48, 37)]
    data = TextClassificationData(*files, batch_size=batch_size, group_by_length=False, **data)
    module, trainer = cls(**model), quiet_trainer(max_epochs=2, **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    scores = {
        key: float(v) for key, v in trainer.callback_metrics.items() if key.startswith("val/")
    }
    return dict(module.named_parameters()), module.get_extra_state().numpy().tobytes(), scores


@each_job
def test_a_resumed_run_is_the_unbroken_one(name):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit(name, callbacks=[saver], enable_checkpointing=True)
    resumed = fit(name, ckpt_path="step=8.ckpt")
    torch.testing.assert_close(resumed[0], whole[0], atol=0, rtol=0)
    assert resumed[1:] == whole[1:]


def fit_on_ranks():
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    return {name: fit(name, batch_size=4, steady=True, **options) for name in JOBS}


def test_weights_calibration_and_scores_depend_on_neither_ranks_nor_accumulation(tmp_path):
    for found in run_on_ranks(fit_on_ranks, 2, tmp_path):
        for name, (weights, stored, scores) in found.items():
            expected = fit(name, batch_size=16, steady=True)
            torch.testing.assert_close(weights, expected[0], atol=1e-5, rtol=1e-4)
            assert (stored, scores) == (expected[1], pytest.approx(expected[2], rel=1e-3))
