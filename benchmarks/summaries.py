"""Histograms and moving averages against the code that people use for them today."""

import contextlib
import itertools
import math
import tempfile
import tracemalloc
from importlib.util import find_spec

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from operations import resnet50_shapes
from timing import median_seconds, options, print_row
from torchmetrics.aggregation import RunningMean

from lightning_ext import summary, writer_for
from lightning_ext.stats import histogram, histograms
from lightning_ext.stats._average import Averages
from lightning_ext.summary import Recorder

BINS = 64


def compare(work, ours, peers, device, rounds):
    times = median_seconds({"ours": ours, **peers}, device, rounds)
    for peer in peers:
        print_row(work, peer, times["ours"], times[peer])


def check(found, tensor):
    """Ours equal NumPy's. ``histc``, under ``wandb.watch`` too, rounds at the edges."""
    counts, _ = np.histogram(tensor.cpu().double().numpy(), BINS)
    assert found.counts.tolist() == counts.tolist()
    rounded = torch.histc(tensor, BINS).cpu().numpy()
    assert np.abs(rounded - counts).sum() <= 4 + 1e-4 * tensor.numel()


def extra_mebibytes(job, device):
    """Return the most memory that a job holds at once, in torch's allocator and NumPy's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        job()
        return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    in_torch = max(itertools.accumulate((e.self_cpu_memory_usage for e in events), initial=0))
    tracemalloc.start()
    job()
    _, in_numpy = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (in_torch + in_numpy) / 2**20


@contextlib.contextmanager
def sdk_peers(tensor, folder):
    """Yield the histograms of those online loggers' SDKs that are installed."""
    peers = {}
    with contextlib.ExitStack() as stack:
        # The SDKs must be imported after `options` has put them offline.
        if find_spec("wandb"):
            import wandb
            from wandb.integration.torch.wandb_torch import TorchHistory

            quiet, watcher = {"silent": True, "console": "off"}, TorchHistory()
            stack.enter_context(wandb.init(mode="offline", dir=folder, settings=quiet))
            peers["`wandb.watch`"] = lambda: watcher.log_tensor_stats(tensor, "x")
        if find_spec("comet_ml"):
            from comet_ml.data_structure import Histogram

            peers["Comet's `Histogram`"] = lambda: Histogram().add(tensor.cpu().numpy().copy())
        yield peers


def one_large_tensor(size, logger, device, rounds, zeros=0.0):
    tensor = (torch.randn(size) * (torch.rand(size) >= zeros)).to(device)
    tenth = tensor[: size // 10]
    check(histogram(tensor, BINS), tensor)
    peers = {
        "`add_histogram`": lambda: logger.experiment.add_histogram("x", tensor, 0),
        "`torch.histc`": lambda: torch.histc(tensor, BINS).cpu(),
        "one `sum()`": tensor.sum,
        "ours, 10 times on a tenth": lambda: [histogram(tenth, BINS) for _ in range(10)],
    }
    work = f"Histogram and statistics of {size:,} float32 values"
    work += f", {zeros:.0%} of them zero" if zeros else ""
    with sdk_peers(tensor, logger.save_dir) as more:
        compare(work, lambda: histogram(tensor, BINS), peers | more, device, rounds)
    return f"{work}: {extra_mebibytes(lambda: histogram(tensor, BINS), device):.2f} MiB extra"


def many_tensors(label, shapes, logger, device, rounds):
    tensors = {f"weights/{i}": torch.randn(s, device=device) * 0.05 for i, s in enumerate(shapes)}
    for name, found in histograms(tensors, BINS).items():
        check(found, tensors[name])
    own = TensorBoardLogger(logger.save_dir, label)
    trainer = Trainer(logger=own, accelerator="cpu", enable_checkpointing=False)

    def ours():
        writer_for(trainer).histograms(histograms(tensors, BINS), step=0)
        own.experiment.flush()

    def loop():
        for name, tensor in tensors.items():
            logger.experiment.add_histogram(name, tensor, 0)
        logger.experiment.flush()

    values = sum(map(math.prod, shapes))
    peers = {
        "an `add_histogram` loop": loop,
        "one `sum()` each": lambda: [*map(torch.sum, tensors.values())],
    }
    compare(f"{len(shapes)} {label} ({values:,} values), written", ours, peers, device, rounds)
    own.finalize("success")


def moving_averages(steps, device, rounds, period=50):
    names = [f"value {i}" for i in range(10)]
    values = [list(row) for row in torch.rand(steps, len(names), device=device)]
    running = [RunningMean(window=period).to(device) for _ in names]

    def ours():
        recorder = Recorder("default", Averages(None, window=period))
        for recorder.step, row in enumerate(values):
            recorder.listen()
            for name, value in zip(names, row, strict=True):
                summary.moving_average(name, value)
            recorder.stop()
            if (recorder.step + 1) % period == 0:
                recorder.averages.fold()
                logged = [average.value for average in recorder.averages.series.values()]
        return logged

    def peer():
        for step, row in enumerate(values):
            for metric, value in zip(running, row, strict=True):
                metric.update(value)
            if (step + 1) % period == 0:
                logged = [metric.compute().item() for metric in running]
        return logged

    np.testing.assert_allclose(ours(), peer(), rtol=1e-5)
    work = f"10 moving averages for {steps} steps, read every {period}"
    compare(work, ours, {"`RunningMean`": peer}, device, rounds)


def main():
    arguments = options(__doc__)
    device, quick = arguments.device, arguments.quick
    rounds = 1 if quick else 7
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        logger = TensorBoardLogger(folder)
        memory = one_large_tensor(100_000 if quick else 25_000_000, logger, device, rounds)
        shapes = list(resnet50_shapes(2 if quick else 64))
        many_tensors("tensors shaped like ResNet-50's", shapes, logger, device, rounds)
        small = [(64,), (256,), (32, 32), (768,), (64, 48)] * 60
        many_tensors("small tensors", small, logger, device, rounds * 3)
        logger.finalize("success")
    moving_averages(50 if quick else 500, device, rounds)
    print(f"\n{memory}")


if __name__ == "__main__":
    main()
