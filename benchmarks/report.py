"""Seconds and megabytes of the report of a long synthetic run, and of a comparison of twenty."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from timing import options

from lightning_ext.report import compare_runs, write_report
from lightning_ext.stats import histograms
from lightning_ext.writers import JSONLogger, writer_for


def write_run(loggers, steps, tensors):
    """Log scalars on every step, and each tensor's weights and gradients on every 200th."""
    writer = writer_for(Trainer(accelerator="cpu", logger=loggers, enable_checkpointing=False))
    names = [f"block{index // 2}.{('weight', 'bias')[index % 2]}" for index in range(tensors)]
    keys = [f"{kind}/{name}" for kind in ("weights", "gradients") for name in names]
    variants = [histograms({key: torch.randn(20_000) for key in keys}) for _ in range(7)]
    random = np.random.default_rng(0)
    for step in range(steps):
        loss = 0.1 + 20 / (step + 50) ** 0.5
        scalars = {"train/loss": loss * random.uniform(0.5, 1.5), "train/loss_avg": loss}
        if step % 200 == 199:
            scalars |= {"val/loss": loss * 1.2, "val/accuracy": 1 / (1 + loss)}
            scalars |= {f"updates/{name}/ratio": random.uniform() for name in names}
            writer.histograms(variants[step % 7], step=step)
        for logger in loggers:
            logger.log_metrics(scalars, step)
    for logger in loggers:
        logger.finalize("success")


def copies(run, folder, count):
    """Copy a run's scalars, as those of four learning rates with several seeds each."""
    for index in range(count):
        (copy := Path(folder, str(index))).mkdir(parents=True)
        shutil.copy(next(Path(run).glob("metrics.*")), copy)
        (copy / "hparams.yaml").write_text(f"lr: 1e-{index % 4 + 1}\nseed: {index // 4}\n")
    return folder


def measure(work, function, *arguments):
    start = time.process_time()
    page = function(*arguments)
    seconds = time.process_time() - start
    print(f"| {work} | {seconds:.1f} s | {page.stat().st_size / 1e6:.1f} MB |", flush=True)
    return page.read_bytes()


def main():
    steps, tensors, runs = (600, 6, 2) if options(__doc__).quick else (100_000, 200, 20)
    with tempfile.TemporaryDirectory() as folder:
        loggers = [JSONLogger(folder, "json"), CSVLogger(folder, "csv")]
        write_run(loggers, steps, tensors)
        for logger in loggers:
            kind = type(logger).__name__
            work = f"Report of {steps:,} steps and {tensors} tensors, {kind}"
            page = measure(work, write_report, logger.log_dir)
            assert page.count(b'"type":"distribution"') == 2 * tensors
            many = copies(logger.log_dir, f"{folder}/{kind}", runs)
            measure(f"Comparison of {runs} such runs, {kind}", compare_runs, [many], folder)


if __name__ == "__main__":
    main()
