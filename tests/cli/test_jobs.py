"""Under SLURM and torchrun, a job takes up its own run and no other, and its nodes agree."""

import errno
import os
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFile
from lightning.pytorch import Callback

from lightning_ext import InputError, SafeCheckpointIO
from lightning_ext.cli import main
from tests.cli.test_interruptions import FIT, LAST, RUN, WINDOWS, unbroken, weights_of
from tests.support.models import labelled_texts, write_csv
from tests.support.trainers import run_on_ranks

COMMAND = [*FIT, *WINDOWS, "--trainer.max_epochs=3", f"--trainer.callbacks+={__name__}.Signals"]
SLURM = {"JOB_NAME": "train", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}


class Signals(Callback):
    number = None

    def on_after_backward(self, trainer, pl_module):
        if trainer.fit_loop.total_batch_idx == 18 and (number := Signals.number):
            Signals.number = None
            signal.raise_signal(number)


@pytest.fixture
def join_slurm(monkeypatch):
    write_csv("train.csv", labelled_texts())
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)

    def join(job, restarts=0):
        for name, value in (SLURM | {"JOB_ID": job, "RESTART_COUNT": restarts}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return join


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_requeued_job_ends_in_its_folder_with_the_weights_of_an_unbroken_one(number, join_slurm):
    expected = unbroken(*COMMAND)
    join_slurm(101)
    Signals.number = number
    with pytest.raises(SystemExit, match="143"):
        main(COMMAND)
    asked = Path("asked").read_text() if Path("asked").exists() else None
    assert asked == ("requeue 101\n" if number == signal.SIGUSR1 else None)
    join_slurm(101, restarts=1)
    main(COMMAND)
    assert list(RUN.parent.glob("version_*")) == [RUN]
    torch.testing.assert_close(weights_of(LAST), expected, rtol=0, atol=0)


def test_what_another_job_has_left_is_never_loaded(join_slurm):
    expected = unbroken(*COMMAND)
    predict = ["predict", f"--ckpt_path={'unbroken' / LAST}", "--data.predict_file=train.csv"]
    main([*predict, "--output=alone.csv"])
    join_slurm(101)
    Signals.number = signal.SIGTERM
    with pytest.raises(SystemExit, match="143"):
        main([*COMMAND, "--seed_everything=1"])
    shutil.copy(LAST, "hpc_ckpt_1.ckpt")
    main(predict)
    assert Path("predictions.csv").read_bytes() == Path("alone.csv").read_bytes()
    join_slurm(102, restarts=1)
    main(COMMAND)
    own = RUN.with_name("version_1") / LAST.relative_to(RUN)
    torch.testing.assert_close(weights_of(own), expected, rtol=0, atol=0)


def test_processes_that_would_each_train_alone_are_refused(monkeypatch):
    write_csv("train.csv", labelled_texts())
    world = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2"}
    for name, value in (world | {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=r"Pass --trainer\.num_nodes 2 --trainer\.devices 1"):
        main(FIT)
    assert not RUN.exists()


def fit_as_a_node():
    rank = int(os.environ.get("RANK", os.environ["LOCAL_RANK"]))
    os.environ |= {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    os.environ |= {"RANK": str(rank), "GROUP_RANK": str(rank)}
    file = write_csv(f"train_{rank}.csv", labelled_texts(seed=rank))
    with pytest.raises(SystemExit) as stopped:
        main([*FIT, f"--data.train_file={file}", "--trainer.num_nodes=2"])
    return str(stopped.value)


def test_nodes_with_different_training_files_all_stop(tmp_path):
    first, second = run_on_ranks(fit_as_a_node, 2, tmp_path)
    assert first == second
    assert "--data.train_file differs between ranks 0 and 1" in first


def test_a_checkpoint_that_a_store_does_not_take_is_an_error(monkeypatch):
    def refuse(file):
        raise PermissionError(errno.EACCES, "Permission denied")

    url = "memory://refusing/last.ckpt"
    SafeCheckpointIO().save_checkpoint({"epoch": 1}, url)
    monkeypatch.setattr(MemoryFile, "commit", refuse)
    with pytest.raises(InputError, match=r"last\.ckpt cannot be written: Permission denied"):
        SafeCheckpointIO().save_checkpoint({"epoch": 2}, url)
    assert SafeCheckpointIO().load_checkpoint(url) == {"epoch": 1}
    fsspec.filesystem("memory").rm("refusing", recursive=True)
