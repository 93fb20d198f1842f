"""All that needs a GPU, as tables for the docs: its tests, the host's waits, and times.

It needs torch, Lightning, torchmetrics, tensorboard, tokenizers, transformers and pytest, and no
network. The package need not be installed. A part that fails does not stop the next.
"""

import faulthandler
import logging
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import losses
import models
import operations
import pytest
import summaries
import torch
import watchers
from lightning.pytorch.loggers import TensorBoardLogger
from timing import options

from lightning_ext import GradientFlowCheck, HistogramSummary, MovingAverageSummary
from tests.gpu.setups import SETUPS
from tests.support.accelerator import Cuda, Simulated
from tests.support.trainers import ROOT

START = time.monotonic()
# Seconds from the start after which no test begins, no measurement begins, and the process ends.
LAST_TEST, LAST_MEASUREMENT, END = 240, 400, 460


def print_head(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


class Outcomes:
    """A pytest plugin that counts each file's outcomes, and keeps to the time."""

    def __init__(self):
        self.by_file = defaultdict(Counter)

    def pytest_runtest_setup(self):
        if time.monotonic() - START > LAST_TEST:
            pytest.fail("out of time", pytrace=False)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.by_file[Path(report.fspath).stem][report.outcome] += 1


def run_tests(settings):
    outcomes = Outcomes()
    flags = ["-q", "--tb=short", "--disable-warnings", "--show-capture=no", "-pno:cacheprovider"]
    flags += ["-pno:faulthandler"]  # which would cancel the timer
    flags += ["--simulate"] * settings.simulate
    status = pytest.main([str(ROOT / "tests" / "gpu"), *flags], [outcomes])
    print_head("Tests", "Passed", "Failed", "Skipped")
    for file, counts in outcomes.by_file.items():
        print(f"| {file} | {counts['passed']} | {counts['failed']} | {counts['skipped']} |")
    return status == pytest.ExitCode.OK


def count_waits(gpu, name):
    callbacks = [MovingAverageSummary(), HistogramSummary(9), GradientFlowCheck(first_n_steps=1)]
    training, validation = gpu.waits_in_fit(
        *SETUPS[name](40), callbacks=callbacks, log_every_n_steps=4, limit_val_batches=3
    )
    print(f"| {name} | {' | '.join(map(str, [*training[6:9], validation[1]]))} |", flush=True)


def measurements(gpu, settings, folder):
    """Yield the jobs that print the other tables."""
    device, quick, logger = gpu.device, settings.quick, TensorBoardLogger(folder)
    print_head("Waits", "Quiet step", "Logging step", "Histogram step", "Validation batch")
    for name in ("default", "tagger", "multilabel", "regressor", "two heads"):
        yield partial(count_waits, gpu, name)
    print()
    yield operations.main

    print_head("Work", "Peer", "Ours", "The peer's", "Ratio")
    size, rounds = (10_000, 1) if quick else (25_000_000, 3)
    for zeros in (0.0, 0.98):
        yield partial(summaries.one_large_tensor, size, logger, device, rounds, zeros)
    shapes = list(operations.resnet50_shapes(1 if quick else 64))
    yield partial(summaries.many_tensors, "tensors of ResNet-50", shapes, logger, device, rounds)
    yield partial(losses.elementwise, (8, 10) if quick else (4096, 1000), 0.5, device, 1)
    yield partial(losses.linear_head, *((32, 4, 10) if quick else (4096, 256, 8000)), 0.5, device)
    shape, rows = ((4, 4, 1, True), 2) if quick else ((300, 256, 1, True), 64)
    name = f"{shape[0]} -> BiLSTM {shape[1]}, batch {rows}"
    yield partial(models.compare_steps, name, shape, rows, not quick, settings)
    yield partial(
        watchers.compare,
        models.synthetic_rows(40 if quick else 2000),
        settings,
        2 if quick else 300,
    )


def attempt(job):
    try:
        if time.monotonic() - START > LAST_MEASUREMENT:
            raise TimeoutError(f"No time is left for {job}.")
        job()
    except Exception:
        traceback.print_exc()
        return False
    return True


def main():
    settings = options(__doc__, simulate="use the simulated device, whose times mean nothing")
    if not settings.simulate and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. To see that this runs, pass --simulate --quick.")
    faulthandler.dump_traceback_later(END, exit=True, file=sys.__stderr__)
    gpu = Simulated() if settings.simulate else Cuda()
    settings.device, settings.trainer_options = gpu.device, gpu.options
    name = torch.cuda.get_device_name() if gpu.is_real else "The simulated device"
    print(f"{name}, torch {torch.__version__}")

    passed = [run_tests(settings)]
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        passed += map(attempt, measurements(gpu, settings, folder))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
