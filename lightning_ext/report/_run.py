"""Everything that the pages show of a run, read from its folder."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from lightning_ext._core import InputError, baselines
from lightning_ext.report._checkpoint import Checkpoint, find_checkpoint
from lightning_ext.report._epochs import Epochs, read_epochs
from lightning_ext.report._faults import Faults, find_faults, without_dead_values
from lightning_ext.report._names import constant_names, split_name
from lightning_ext.report._restarts import Restarts, read_restarts
from lightning_ext.report._scalars import CSV_FILE, first_time, read_scalars
from lightning_ext.report._series import Series
from lightning_ext.report._settings import SETTINGS_FILES, USED, Settings, read_settings
from lightning_ext.report._summaries import Summaries, read_summaries
from lightning_ext.writers import METRICS_FILE, SUMMARIES_FILE

REPORT_FILE = "report.html"

_LOG_FILES = (METRICS_FILE, CSV_FILE, SUMMARIES_FILE)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Run:
    """A run as its folder describes it. Names are without the logger's ``prefix``.

    Attributes:
        constants: What the best constant answer gets, under the name of the score.
    """

    folder: Path
    scalars: dict[str, Series]
    constants: dict[str, Series]
    summaries: Summaries
    checkpoint: Checkpoint | None
    settings: Settings
    epochs: Epochs
    faults: Faults
    restarts: Restarts

    def cut_short(self) -> list[str]:
        """Return the files whose last line has no end."""
        names = []
        for path in (self.folder / name for name in _LOG_FILES):
            if path.is_file() and (size := path.stat().st_size):
                with path.open("rb") as file:
                    file.seek(size - 1)
                    names += [] if file.read(1) in b"\r\n" else [path.name]
        return names

    def started(self) -> datetime:
        """Return when the run began to log, or else when the oldest file was written."""
        files = (self.folder / name for name in (*_LOG_FILES, *SETTINGS_FILES))
        oldest = min(file.stat().st_mtime for file in files if file.is_file())
        return datetime.fromtimestamp(
            self.restarts.from_scratch or first_time(self.folder) or oldest
        )

    @cached_property
    def last_step(self) -> int | None:
        """The last step for which anything but a test result was logged."""
        named = {name: int(series.steps[-1]) for name, series in self.scalars.items()}
        for kind in vars(self.summaries).values():
            named |= {name: records[-1]["step"] for name, records in kind.items() if records}
        trained = [s for n, s in named.items() if n != "epoch" and split_name(n)[0] != "test"]
        return max(trained or named.values(), default=None)

    def result(self, name: str) -> tuple[int, float]:
        """Return a scalar's step and value: for validation at the checkpoint, and else the last."""
        series, index = self.scalars[name], -1
        if (
            split_name(name)[0] == "val"
            and self.checkpoint
            and self.checkpoint.step in series.steps
        ):
            index = int(np.searchsorted(series.steps, self.checkpoint.step))
        return int(series.steps[index]), float(series.values[index])

    def constant(self, name: str) -> float | None:
        """Return what the best constant answer gets for a score, if that is known."""
        if (series := self.constants.get(name)) is not None:
            index = int(np.searchsorted(series.steps, self.result(name)[0], "right")) - 1
            value = float(series.values[max(index, 0)])
            return value if np.isfinite(value) else None
        return baselines.of_any_constant(split_name(name)[1])


def read_run(folder: Path, *, texts_only: bool = False) -> Run:
    """Read a run that has finished, is still going, or was killed.

    Args:
        folder: The run's.
        texts_only: Pass over its histograms, tables and images.
    """
    _check_is_run(folder)
    restarts = read_restarts(folder)
    scalars = read_scalars(folder, restarts)
    prefix = _prefix(list(scalars))
    scalars = _without(prefix, scalars)
    checkpoint = find_checkpoint(folder, scalars, restarts)
    marked = checkpoint.step if checkpoint else None
    summaries = read_summaries(folder, restarts, marked, texts_only=texts_only)
    summaries = Summaries(*(_without(prefix, kind) for kind in vars(summaries).values()))
    settings = read_settings(folder, checkpoint.optimizer if checkpoint else {})
    constants = {score: scalars.pop(name) for score, name in constant_names(scalars).items()}
    faults = find_faults(scalars, summaries, _batches_in_a_step(settings))
    epochs, scalars = read_epochs(scalars), without_dead_values(scalars, faults)
    return Run(
        folder, scalars, constants, summaries, checkpoint, settings, epochs, faults, restarts
    )


def _batches_in_a_step(settings: Settings) -> int | None:
    used = settings.get(USED, {})
    try:
        return int(used["accumulate_grad_batches"]) * int(used["world_size"])
    except (KeyError, ValueError):
        return None


def runs_below(folder: Path) -> list[Path]:
    """Return the runs one or two levels down, unless the folder is a run itself."""
    if any((folder / name).is_file() for name in _LOG_FILES):
        return []
    patterns = [f"{depth}/{name}" for depth in ("*", "*/*") for name in _LOG_FILES]
    found = {file.parent for pattern in patterns for file in folder.glob(pattern)}
    return sorted(found, key=lambda run: (run.parent, len(run.name), run.name))


def _check_is_run(folder: Path) -> None:
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise InputError(
            f"{folder} {found}. Pass a run's folder, such as lightning_logs/version_0."
        )
    if any((folder / name).is_file() for name in _LOG_FILES):
        return
    if below := runs_below(folder):
        latest = max(below, key=lambda run: run.stat().st_mtime)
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
