"""Stopping a fit on SIGTERM, and going on from its checkpoint with the settings that it had."""

import argparse
import os
import re
import signal
import threading
import warnings
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_ext._core import check_format_version, holds_secret, local_path, read_file
from lightning_ext._lightning import callbacks_of, stop_as_on_sigterm

CONFIG_FILE = "config.yaml"

_KEY = "lightning_ext_settings"
_FORMAT_VERSION = 1
_FOR_ANY_FILE = ("batch_size", "max_length", "group_by_length", "num_workers")
_SHAPE_THE_WEIGHTS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "max_epochs",
    "max_steps",
    "precision",
    "val_check_interval",
)


def exists(location: str) -> bool:
    """Say whether anything is at a path or a URL."""
    return bool(get_filesystem(location).exists(location))


def folder_above(checkpoint: str) -> str:
    """Return the run's folder, if the checkpoint lies where ``fit`` has put it."""
    local = local_path(checkpoint)
    return str(local.resolve().parent.parent) if local else checkpoint.rsplit("/", 2)[0]


def earlier_settings(checkpoint: dict[str, Any], path: str | None) -> dict[str, Any]:
    """Return what `Resumable` has stored, or else the like from the run's ``config.yaml``."""
    if (stored := checkpoint.get(_KEY)) is not None:
        found = stored.get("format_version")
        check_format_version("The checkpoint's settings", found, _FORMAT_VERSION)
        return _plain_settings(stored)
    config = read_file(f"{folder_above(path)}/{CONFIG_FILE}") if path else None
    try:
        return _plain_settings(yaml.safe_load(config)) if config else {}
    except (yaml.YAMLError, AttributeError):  # another program's file
        return {}


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out secrets, and any class to build, as the file may be someone else's."""

    def plain(named: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in named.items()
            if all(isinstance(v, int | float | str) for v in _listed(value))
            and not holds_secret(name, value)
        }

    data, trainer = settings.get("data") or {}, settings.get("trainer") or {}
    return {
        "data": {
            "class_path": data.get("class_path"),
            "init_args": plain(data.get("init_args", {})),
        },
        "trainer": plain({name: trainer.get(name) for name in _SHAPE_THE_WEIGHTS}),
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def data_to_keep(earlier: dict[str, Any], arguments: list[str], default: str) -> dict[str, Any]:
    """Return the default of ``--data``. With another training file, it names no other files."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-c", nargs="?")
    parser.add_argument("--data", "--data.class_path", nargs="?", default=default)
    flags = (f"--data.{n}{name}" for n in ("", "init_args.") for name in ("train", "train_file"))
    parser.add_argument(*flags, dest="train", nargs="?")
    given, data = parser.parse_known_args(arguments)[0], earlier.get("data", {})
    is_same_class = str(data.get("class_path")).split(".")[-1] == str(given.data).split(".")[-1]
    if not is_same_class or (given.config and given.data == default):
        return {"class_path": default}
    kept = data["init_args"]
    train = Path(str(kept.get("train_file", kept.get("train"))))
    if given.config or (given.train and Path(given.train).resolve() != train.resolve()):
        kept = {name: value for name, value in kept.items() if name in _FOR_ANY_FILE}
    return {"class_path": given.data, "init_args": kept}


def updated(earlier: dict[str, Any], now: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Return a resumed run's configuration. Without ``--config``, only what was given changes."""
    flags = {re.split("[=+]", argument)[0] for argument in arguments}
    if flags.isdisjoint({"--config", "-c", "--trainer"}):
        trainer = {
            name: value for name, value in now["trainer"].items() if f"--trainer.{name}" in flags
        }
        given = {
            name: value for name, value in now.items() if name == "data" or f"--{name}" in flags
        }
        now = given | {"trainer": earlier.get("trainer", {}) | trainer}
    return earlier | now | {"ckpt_path": None}  # so that it still repeats the run from nothing


def warn_of_dropped(earlier: dict[str, Any], settings: dict[str, Any]) -> None:
    """Name the Trainer's settings that the run had, and that are now left out."""
    now = _plain_settings(settings)["trainer"]
    dropped = [
        f"--trainer.{name} {value}"
        for name, value in earlier.get("trainer", {}).items()
        if now.get(name) != value and now.get(name) in (None, 1, -1)  # Lightning's defaults
    ]
    if dropped:
        warnings.warn(
            f"The checkpoint's run had {' '.join(dropped)}, and this one has not. To keep all of "
            f"its settings, pass its {CONFIG_FILE} to --config.",
            stacklevel=1,
        )


class Resumable(Callback):
    """Stores the settings, stops all ranks after one batch on SIGTERM, and keeps a stop stopped."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = {"format_version": _FORMAT_VERSION, **_plain_settings(settings)}
        self.signalled = False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self._settings

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for stopper in early_stoppers(trainer):  # Lightning would put the earlier patience back
            if state := checkpoint.get("callbacks", {}).get(stopper.state_key):
                state["patience"] = stopper.patience
        for saver in trainer.checkpoint_callbacks:
            state = checkpoint.get("callbacks", {}).get(saver.state_key)
            if state and isinstance(saver, ModelCheckpoint):
                state |= _moved(state, str(saver.dirpath))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= any(map(is_out_of_patience, early_stoppers(trainer)))
        # Lightning's handler calls a collective wherever the signal finds it, which hangs the
        # ranks. It puts the original one back when the fit ends.
        if trainer.world_size > 1 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note_signal)

    def _note_signal(self, *_: Any) -> None:
        self.signalled = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # With several ranks, Lightning waits for the device here anyway.
        if trainer.world_size > 1 and trainer.strategy.reduce_boolean_decision(
            self.signalled, all=False
        ):
            stop_as_on_sigterm(trainer)


def _moved(state: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return a checkpoint callback's paths in a run folder that was moved, or is spelt another way.

    Lightning would forget its best score, and then overwrite the best checkpoint with a worse one.
    """

    def here(path: str) -> str:
        return path and os.path.join(folder, Path(path).name)  # noqa: PTH118

    if state["best_model_path"] and not exists(here(state["best_model_path"])):
        return {}
    names = ("best_model_path", "kth_best_model_path", "last_model_path")
    paths = {name: here(state[name]) for name in names}
    best = {here(path): score for path, score in state["best_k_models"].items()}
    return paths | {"best_k_models": best, "dirpath": folder}


def early_stoppers(trainer: Trainer) -> list[EarlyStopping]:
    """Return the Trainer's ``EarlyStopping`` callbacks."""
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, EarlyStopping)]


def is_out_of_patience(stopper: EarlyStopping) -> bool:
    """Say whether its score has failed to improve for as long as it waits."""
    return stopper.wait_count >= max(stopper.patience, 1)
