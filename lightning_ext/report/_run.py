"""Everything that the page shows, read from one folder."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from lightning_ext._core import InputError, logged_keys
from lightning_ext.report._checkpoint import Checkpoint, find_checkpoint
from lightning_ext.report._scalars import CSV_FILE, Series, read_scalars
from lightning_ext.report._settings import SETTINGS_FILES, read_settings
from lightning_ext.report._summaries import Summaries, read_summaries
from lightning_ext.writers import METRICS_FILE, SUMMARIES_FILE

_LOG_FILES = (METRICS_FILE, CSV_FILE, SUMMARIES_FILE)
_COUNTER = re.compile(f"(/nan_count|/inf_count|{logged_keys.NON_FINITE_SUFFIX})$")
_STATISTIC = re.compile(r"/(mean|rms|min|max|zero_share)$")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Run:
    """A run as its folder describes it. Names are without the logger's ``prefix``."""

    folder: Path
    scalars: dict[str, Series]
    summaries: Summaries
    checkpoint: Checkpoint | None
    settings: dict[str, list[tuple[str, str]]]

    def cut_short(self) -> list[str]:
        """Return the files whose last line has no end."""
        names = []
        for path in (self.folder / name for name in _LOG_FILES):
            if path.is_file() and (size := path.stat().st_size):
                with path.open("rb") as file:
                    file.seek(size - 1)
                    names += [] if file.read(1) in b"\r\n" else [path.name]
        return names

    def not_finite(self) -> dict[str, list[int]]:
        """Return, for each series or tensor that held NaNs or infinities, the first such steps."""
        found: dict[str, set[int]] = defaultdict(set)
        for name, series in self.scalars.items():
            if counter := _COUNTER.search(name):
                found[name[: counter.start()]].update(series.steps[series.values > 0][:20].tolist())
            elif not _STATISTIC.search(name):  # which is NaN for an empty tensor too
                found[name].update(series.steps[~np.isfinite(series.values)][:20].tolist())
        # Not a histogram's own inf_count: on a log scale, that counts zeros.
        for name, records in self.summaries.histograms.items():
            found[name].update(record["step"] for record in records if record["nan_count"])
        return {name: sorted(steps)[:20] for name, steps in found.items() if steps}


def read_run(folder: Path) -> Run:
    """Read a run that has finished, is still going, or was killed."""
    _check_is_run(folder)
    scalars = read_scalars(folder)
    prefix = _prefix(list(scalars))
    scalars = _without(prefix, scalars)
    checkpoint = find_checkpoint(folder, scalars)
    summaries = read_summaries(folder, checkpoint.step if checkpoint else None)
    summaries = Summaries(*(_without(prefix, kind) for kind in vars(summaries).values()))
    return Run(folder, scalars, summaries, checkpoint, read_settings(folder))


def _check_is_run(folder: Path) -> None:
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise InputError(
            f"{folder} {found}. Pass a run's folder, such as lightning_logs/version_0."
        )
    if any((folder / name).is_file() for name in _LOG_FILES):
        return
    below = [
        file
        for depth in ("*", "*/*")
        for name in _LOG_FILES
        for file in folder.glob(f"{depth}/{name}")
    ]
    if below:
        latest = max(below, key=lambda file: file.stat().st_mtime).parent
        raise InputError(f"{folder} holds runs, but is not one. Pass one, such as {latest}.")
    just_started = any((folder / name).is_file() for name in SETTINGS_FILES)
    if not just_started or any(folder.glob("events.out.tfevents.*")):
        raise InputError(
            f"{folder} has no {METRICS_FILE} or {CSV_FILE}. The report reads what JSONLogger or "
            "CSVLogger wrote, so add one of them to the Trainer's loggers."
        )


def _prefix(names: list[str]) -> str:
    """Tell the logger's prefix from the ``epoch`` that Lightning logs with every ``self.log``."""
    candidates = (name.removesuffix("epoch") for name in names if name.endswith("-epoch"))
    return next((start for start in candidates if all(n.startswith(start) for n in names)), "")


def _without(prefix: str, named: dict[str, _T]) -> dict[str, _T]:
    return {name.removeprefix(prefix): value for name, value in named.items()}
