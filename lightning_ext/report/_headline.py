"""The top of a report: its title, its figures, and the settings that decide most."""

import re
from pathlib import PureWindowsPath
from typing import Any

from lightning_ext._core import logged_keys
from lightning_ext.report._names import is_rate, loss_names, split_name
from lightning_ext.report._run import Run
from lightning_ext.report._settings import USED
from lightning_ext.report._text import figure, shortened
from lightning_ext.report._verdict import ranked_scores, shortfall

_MOST_TILES = 12  # for each stage
_DATA_SETTING = re.compile(r"train_(file|path|dir)|data_?(set|file|path|dir)(_name)?")
_OF_A_GROUP = re.compile(r"^groups[^.]*\.(.+)\.(\w+)$")
_LOGGED = "as logged in"
_FIRST = ("optimizer", "learning_rate", _LOGGED, "schedule", "epochs run", "loss", "smoothing")
_SAYS_NOTHING = {"accumulate_grad_batches": "1", "world_size": "1", "loss.ignore_index": "-100"}


def short_path(run: Run) -> str:
    """Return the last two parts of the run's folder."""
    return "/".join(run.folder.resolve().parts[-2:])


def subject(run: Run) -> str:
    """Return the names of the model and the data, as far as they are known."""
    used, model, data = (run.settings.get(group, {}) for group in (USED, "model", "data"))
    named = data | run.settings.get("hyperparameters", {})
    path = next((value for name, value in named.items() if _DATA_SETTING.fullmatch(name)), "")
    source = "/".join(PureWindowsPath(path.partition("?")[0]).parts[-2:])
    source = source or used.get("data") or data.get("class", "").rpartition(".")[2]
    name = used.get("model") or model.get("class", "").rpartition(".")[2] or short_path(run)
    return shortened(name, 80) + (f" on {shortened(source, 80)}" if source else "")


def progress(run: Run) -> str:
    """Return how far the run has come."""
    if run.last_step is None:
        return "Nothing has been logged yet"
    return f"Logged up to {run.epochs.when(run.last_step)}"


def tiles(run: Run) -> list[dict[str, Any]]:
    """Return the headline figures: test results, then validation, then the training loss."""
    chosen = []
    for stage in ("test", "val"):
        names = ranked_scores(list(run.scalars), stage)
        if f"{stage}/{logged_keys.PER_COLUMN}" in run.summaries.tables:
            names = [name for name in names if "/" not in split_name(name)[1]]
        chosen += names[:_MOST_TILES]
    shown = []
    for name in chosen + loss_names(run.scalars, "train", "")[:1]:
        (step, value), stage = run.result(name), split_name(name)[0]
        note = "" if stage == "test" else run.epochs.when(step)
        if stage == "val" and run.checkpoint and run.checkpoint.step == step:
            note = run.checkpoint.title.lower()
        shown.append(
            {"name": name, "value": value, "note": note, "stage": stage or "train"}
            | {"constant": run.constant(name), "shortfall": shortfall(run, name)}
        )
    return shown


def used_settings(run: Run) -> dict[str, str]:
    """Return the optimizer, learning rate, schedule, smoothing and length that the run had."""
    used = run.settings.get(USED, {})
    rows = {
        _OF_A_GROUP.sub(r"\2 of \1", name): value
        for name, value in used.items()
        if name not in ("model", "data") and _SAYS_NOTHING.get(name) != value
    }
    kinds = {name.partition(" ")[0] for name in rows}  # several optimizers are numbered
    if "optimizer" in kinds and "schedule" not in kinds:
        rows["schedule"] = "none"
    for name in [name for name in run.scalars if is_rate(name)][:4]:
        if len(rates := run.scalars[name].finite().values):
            rows[f"{_LOGGED} {name}"] = f"peak {figure(rates.max())}, last {figure(rates[-1])}"
    for name, value in run.settings.get("callbacks", {}).items():
        if match := re.fullmatch(r"MovingAverageSummary\.(decay|window)", name):
            rows["smoothing of the loss curve"] = f"{match[1]} {value}"
    if count := run.epochs.count:
        limit = rows.pop("max_epochs", None) or run.settings.get("trainer", {}).get("max_epochs")
        rows["epochs run"] = f"{count:,}" + (f" of {limit}" if limit and limit != "-1" else "")

    def place(name: str) -> int:
        return next((i for i, word in enumerate(_FIRST) if name.startswith(word)), len(_FIRST))

    return {name: rows[name] for name in sorted(rows, key=place)}
