"""What the speed benchmarks share: options, interleaved timing, and the table's rows."""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch


def options(description, **flags):
    """Parse the command line, keep the logger SDKs offline, and use one CPU thread."""
    parser = argparse.ArgumentParser(description=description)
    for flag, meaning in flags.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--data", type=Path, help="the folder that holds the public data sets")
    offline = Path(__file__).parents[1] / "tests" / "offline.env"
    os.environ.update(line.split("=") for line in offline.read_text().split())
    torch.set_num_threads(1)
    torch.manual_seed(0)
    settings = parser.parse_args()
    settings.trainer_options = lambda: {"accelerator": settings.device.type, "devices": 1}
    return settings


def median_seconds(jobs, device, rounds=9):
    """Run the named jobs in turn, round after round, and return each one's median time."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if device.type != "cpu":
                torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def print_row(work, peer, ours_seconds, peer_seconds):
    """Print a Markdown row: the work, the peer, both times, and how many times faster we are."""
    times = f"{ours_seconds * 1e3:.4g} ms | {peer_seconds * 1e3:.4g} ms"
    print(f"| {work} | {peer} | {times} | {peer_seconds / ours_seconds:.2f}x |", flush=True)


def timed(function, seconds):
    """Return a function that adds the time in this one to ``seconds[-1]``."""

    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[-1] += time.perf_counter() - start
        return result

    return call


def time_hooks(callback, seconds):
    """Add the time in a callback's own hooks to ``seconds[-1]``. Whole fits vary by more."""
    ours = (cls for cls in type(callback).__mro__ if cls.__module__.startswith("lightning_ext"))
    for name in {name for cls in ours for name in vars(cls) if name.startswith(("on_", "_on_"))}:
        setattr(callback, name, timed(getattr(callback, name), seconds))
