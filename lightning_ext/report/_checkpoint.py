"""Find the checkpoint to mark, from what ``ModelCheckpoint`` left in a run's folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from lightning_ext._lightning import stored_step
from lightning_ext.report._restarts import Restarts
from lightning_ext.report._series import Series
from lightning_ext.writers import group_settings

_MOST_OPENED = 8


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's place on the loggers' x-axis. ``monitor`` is set if it is the best by one."""

    file: str
    step: int
    monitor: str | None = None
    score: float | None = None
    mode: str = "min"
    optimizer: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """What to call it: only a checkpoint known to be the best is called so."""
        best = self.monitor or Path(self.file).stem == "best"
        return "Best checkpoint" if best else "Last saved checkpoint"


def find_checkpoint(
    folder: Path, scalars: Mapping[str, Series], restarts: Restarts
) -> Checkpoint | None:
    """Return the best checkpoint, or the last one if no metric is known to have been monitored."""
    files = sorted((folder / "checkpoints").rglob("*.ckpt"), key=_age) or sorted(
        folder.glob("*.ckpt"), key=_age
    )
    opened = {file: _load(file) for file in files[:_MOST_OPENED]}
    for file, content in list(opened.items()):
        if (_last_step(file, content) or 0) >= restarts.step_limit_at(-_age(file)):
            del opened[file]
    by_progress = sorted(opened, key=lambda file: -(_last_step(file, opened[file]) or 0))
    for file in by_progress:
        for key, state in opened[file].get("callbacks", {}).items():
            if "Checkpoint" not in str(key) or state.get("best_model_score") is None:
                continue
            # By name, because the folder may have been copied from another machine.
            name = PureWindowsPath(state["best_model_path"]).name
            best = next((other for other in files if other.name == name), None)
            if best and (step := _last_step(best, opened.get(best) or _load(best))) is not None:
                monitor, score = state["monitor"], float(state["best_model_score"])
                step = _logged_step(step, scalars.get(monitor), score)
                mode = "max" if "'mode': 'max'" in str(key) else "min"
                path, optimizer = best.relative_to(folder).as_posix(), _optimizer(opened[file])
                return Checkpoint(path, step, monitor, score, mode, optimizer)
    for file in sorted(by_progress, key=lambda file: file.stem != "best"):
        if (step := _last_step(file, opened[file])) is not None:
            path = file.relative_to(folder).as_posix()
            return Checkpoint(path, step, optimizer=_optimizer(opened[file]))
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


def _last_step(file: Path, content: dict[str, Any]) -> int | None:
    """Return the last step whose update is in the checkpoint."""
    try:
        step, epochs = stored_step(content), content["loops"]["fit_loop"]["epoch_progress"]["total"]
        # At the end of a batch or of a validation run, Lightning has yet to move the axis on.
        is_behind = epochs["started"] > epochs["processed"] and content["global_step"] != step
    except KeyError:
        match = re.search(r"step=(\d+)", file.name)
        step, is_behind = int(match[1]) if match else 0, False
    return step if is_behind else step - 1 if step else None


def _logged_step(step: int, monitored: Series | None, score: float) -> int:
    """Prefer a neighbouring step at which this very score was logged."""
    if monitored is not None:
        near = (abs(monitored.steps - step) <= 1) & np.isclose(monitored.values, score, atol=0)
        if near.any() and step not in monitored.steps[near]:
            return int(monitored.steps[near][0])
    return step


def _optimizer(content: dict[str, Any]) -> dict[str, Any]:
    """Return the first parameter group's settings, for a run that recorded none."""
    try:
        return group_settings(content["optimizer_states"][0]["param_groups"][0])
    except (LookupError, TypeError, AttributeError):
        return {}
