"""What a run leaves for its user: its settings, and a way to resume."""

import shlex
import warnings
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ext._core import (
    for_terminal,
    holds_secret,
    local_path,
    read_file,
    redact,
    write_file,
)
from lightning_ext._lightning import is_trial
from lightning_ext.cli._resume import CONFIG_FILE, updated
from lightning_ext.writers import write_setup


class RunRecord(Callback):
    """Writes the settings as the run starts, and leaves an interrupted fit ready to resume."""

    def __init__(self, settings: dict[str, Any], arguments: list[str]) -> None:
        self._settings, self._arguments = settings, arguments

    def _save(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings, self._settings = self._settings, {}
        if not settings or not speaks(trainer):
            return
        path = f"{run_folder(trainer)}/{CONFIG_FILE}"
        if earlier := read_file(path):
            settings = updated(yaml.safe_load(earlier), settings, self._arguments)
        else:
            for logger in trainer.loggers:
                if not isinstance(logger, CSVLogger | TensorBoardLogger):
                    logger.log_hyperparams(redact("", settings))
        private = holds_secret("", settings) and local_path(path) is not None
        text = yaml.safe_dump(settings if private else redact("", settings), sort_keys=False)
        write_file(path, text.encode(), private=private)
        if private:
            warnings.warn(
                f"{short(path)} holds a key, token or password, so only you can read it. An "
                "environment variable, such as COMET_API_KEY, is a better place for one.",
                stacklevel=1,
            )

    on_validation_start = on_test_start = _save

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)
        if speaks(trainer):
            write_setup(trainer, run_folder(trainer), restored=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A checkpoint callback keeps its folder's URL, and a DataModule may keep its arguments.
        for name in checkpoint.keys() & {"callbacks", "datamodule_hyper_parameters"}:
            if holds_secret(name, checkpoint[name]):
                checkpoint[name] = redact(name, checkpoint[name])

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if trainer.state.fn != "fit":  # the weights may be the best checkpoint's, not the last's
            return
        saved = checkpoints(trainer)[-1:]
        if isinstance(exception, SIGTERMException) and trainer.checkpoint_callbacks:
            saved = [_save_last(trainer)]
        if isinstance(exception, KeyboardInterrupt | SIGTERMException) and speaks(trainer):
            print("\nInterrupted.")
            for path in saved:
                say("Resume", f"lightning-ext fit {config_flag(trainer)} --ckpt_path {short(path)}")


def _save_last(trainer: Trainer) -> str:
    """Save between two batches, which is where Lightning stops every rank on SIGTERM."""
    folder = getattr(trainer.checkpoint_callbacks[-1], "dirpath", None)
    path = f"{folder or f'{run_folder(trainer)}/checkpoints'}/last.ckpt"
    if trainer.is_global_zero and Path(path).is_symlink():  # to a checkpoint that is to stay
        Path(path).unlink()
    status, trainer.state.status = trainer.state.status, TrainerStatus.RUNNING  # all ranks are here
    trainer.save_checkpoint(path, weights_only=False)
    trainer.state.status = status
    return path


def speaks(trainer: Trainer) -> bool:
    """Say whether this process writes and prints for the run."""
    return trainer.is_global_zero and not is_trial(trainer)


def say(name: str, value: str, width: int = 0) -> None:
    """Print one line of a summary, with room for a name of ``width`` characters."""
    print(for_terminal(f"{name + ':':<{max(width + 1, 13)}} {value}"))


def checkpoints(trainer: Trainer) -> list[str]:
    """Return each checkpoint callback's best file."""
    savers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
    return [saver.best_model_path for saver in savers if saver.best_model_path]


def config_flag(trainer: Trainer) -> str:
    """Return the flag that repeats the run's settings."""
    return f"--config {short(f'{run_folder(trainer)}/{CONFIG_FILE}')}"


def run_folder(trainer: Trainer) -> str:
    """Return the file logger's folder."""
    folder = trainer.loggers[0].log_dir
    return str(local_path(folder) or folder)


def short(path: str | Path) -> str:
    """Return a path as the user would type it."""
    if "://" not in str(path) and (full := Path(path).absolute()).is_relative_to(Path.cwd()):
        path = full.relative_to(Path.cwd())
    return shlex.quote(str(path))
