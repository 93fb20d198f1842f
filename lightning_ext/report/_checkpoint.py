"""Find the checkpoint to mark, from what ``ModelCheckpoint`` left in a run's folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from lightning_ext._lightning import stored_step
from lightning_ext.report._scalars import Series

_MOST_OPENED = 8


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's place on the loggers' x-axis. ``monitor`` is set if it is the best by one."""

    file: str
    step: int
    monitor: str | None = None
    score: float | None = None

    @property
    def title(self) -> str:
        """What to call it: only a checkpoint known to be the best is called so."""
        best = self.monitor or Path(self.file).stem == "best"
        return "Best checkpoint" if best else "Last saved checkpoint"


def find_checkpoint(folder: Path, scalars: Mapping[str, Series]) -> Checkpoint | None:
    """Return the best checkpoint, or the last one if no metric is known to have been monitored."""
    files = sorted((folder / "checkpoints").rglob("*.ckpt"), key=_age) or sorted(
        folder.glob("*.ckpt"), key=_age
    )
    opened = {file: _load(file) for file in files[:_MOST_OPENED]}
    by_progress = sorted(opened, key=lambda file: -(_steps_done(file, opened[file]) or 0))
    for file in by_progress:
        for key, state in opened[file].get("callbacks", {}).items():
            if "Checkpoint" not in str(key) or state.get("best_model_score") is None:
                continue
            # By name, because the folder may have been copied from another machine.
            name = PureWindowsPath(state["best_model_path"]).name
            best = next((other for other in files if other.name == name), None)
            if best and (done := _steps_done(best, opened.get(best) or _load(best))) is not None:
                monitor, score = state["monitor"], float(state["best_model_score"])
                step = _logged_step(done, scalars.get(monitor), score)
                return Checkpoint(best.relative_to(folder).as_posix(), step, monitor, score)
    for file in sorted(by_progress, key=lambda file: file.stem != "best"):
        if done := _steps_done(file, opened[file]):
            return Checkpoint(file.relative_to(folder).as_posix(), done - 1)
    return None


def _age(file: Path) -> float:
    try:
        return -file.stat().st_mtime
    except OSError:  # a run that is still going has just replaced it
        return 0.0


def _load(file: Path) -> dict[str, Any]:
    """Open a checkpoint without running code from it or reading its weights."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # half-written, or it holds objects: torch's errors have no common class
        return {}
    return content if isinstance(content, dict) else {}


def _steps_done(file: Path, content: dict[str, Any]) -> int | None:
    try:
        return stored_step(content)
    except KeyError:
        match = re.search(r"step=(\d+)", file.name)
        return int(match[1]) if match else None


def _logged_step(done: int, monitored: Series | None, score: float) -> int:
    """Lightning saves just before or just after it moves the axis on. The score tells which."""
    if monitored is not None:
        near = np.isin(monitored.steps, (done - 1, done))
        if near.any():
            return int(monitored.steps[near][np.abs(monitored.values[near] - score).argmin()])
    return max(done - 1, 0)
