"""Quiet Trainers, and several gloo ranks under a hard time limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer

ROOT = Path(__file__).parents[2]
SHARDS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp2 = pytest.mark.skipif(not SHARDS_ON_CPU, reason="this torch runs FSDP2 on GPUs only")


def quiet_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "max_epochs": 1,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def run_python(*arguments, cwd=None, timeout=400):
    """Run Python with the checkout importable, and end every process that it started."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a hung rank survives SIGTERM
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_on_ranks(function, ranks, folder, timeout=400):
    """Call a test module's ``function()`` on each rank, in ``folder``; return what each returned.

    A launch takes seconds, so put many cases in one. Trainers made there take ``devices=ranks``.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    arguments = [function.__module__, function.__name__, ranks, port]
    result = run_python("-m", "tests.support.ranks", *arguments, cwd=folder, timeout=timeout)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return [torch.load(Path(folder, f"rank{r}.pt"), weights_only=False) for r in range(ranks)]
