"""What a run leaves for its user: its settings, its report, and what to type next."""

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
from lightning_ext._lightning import datamodule_of, is_trial
from lightning_ext.cli._report import report_on
from lightning_ext.cli._resume import CONFIG_FILE, early_stoppers, is_out_of_patience, updated
from lightning_ext.data import SequenceData
from lightning_ext.modules import SECTION, read_checkpoint


class RunRecord(Callback):
    """Writes ``config.yaml`` as the run starts, and leaves an interrupted fit ready to resume."""

    def __init__(self, settings: dict[str, Any], arguments: list[str]) -> None:
        self._settings, self._arguments = settings, arguments

    def _save(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings, self._settings = self._settings, {}
        if not settings or not _speaks(trainer):
            return
        path = f"{_folder(trainer)}/{CONFIG_FILE}"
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
                f"{_short(path)} holds a key, token or password, so only you can read it. An "
                "environment variable, such as COMET_API_KEY, is a better place for one.",
                stacklevel=1,
            )

    on_train_start = on_validation_start = on_test_start = _save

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
        saved = _checkpoints(trainer)[-1:]
        if isinstance(exception, SIGTERMException) and trainer.checkpoint_callbacks:
            saved = [_save_last(trainer)]
        if isinstance(exception, KeyboardInterrupt | SIGTERMException) and _speaks(trainer):
            print("\nInterrupted.")
            for path in saved:
                _say("Resume", f"lightning-ext fit {_config(trainer)} --ckpt_path {_short(path)}")


def _save_last(trainer: Trainer) -> str:
    """Save between two batches, which is where Lightning stops every rank on SIGTERM."""
    folder = getattr(trainer.checkpoint_callbacks[-1], "dirpath", None)
    path = f"{folder or f'{_folder(trainer)}/checkpoints'}/last.ckpt"
    if trainer.is_global_zero and Path(path).is_symlink():  # to a checkpoint that is to stay
        Path(path).unlink()
    status, trainer.state.status = trainer.state.status, TrainerStatus.RUNNING  # all ranks are here
    trainer.save_checkpoint(path, weights_only=False)
    trainer.state.status = status
    return path


def print_report(trainer: Trainer) -> None:
    """Write the report, and say where it is."""
    if _speaks(trainer):
        _say("Report", _short(report_on(_folder(trainer))))


def print_outcome(trainer: Trainer) -> None:
    """Print a fit's best checkpoint with its scores, the report, and the command to run next."""
    if not _speaks(trainer):
        return
    print()
    for stopper in filter(is_out_of_patience, early_stoppers(trainer)):
        _say(
            "Early stop",
            f"{stopper.monitor} has not improved in {stopper.wait_count} validation runs. To train "
            "on, resume with an EarlyStopping of more patience in --trainer.callbacks.",
        )
    if not (paths := _checkpoints(trainer)):
        print_report(trainer)
        return
    checkpoint = read_checkpoint(paths[0])
    for name, score in checkpoint[SECTION]["validation_scores"].items():
        _say(name, f"{score:.4f}")
    _say("Checkpoint", f"{_short(paths[0])} (epoch {checkpoint['epoch']})")
    print_report(trainer)
    source = _config(trainer)
    if isinstance(data := datamodule_of(trainer), SequenceData):
        source = f"--data.predict{data._source_suffix} YOUR_FILE"
    _say("Next", f"lightning-ext predict --ckpt_path {_short(paths[0])} {source}")


def _speaks(trainer: Trainer) -> bool:
    return trainer.is_global_zero and not is_trial(trainer)


def _say(name: str, value: str) -> None:
    print(for_terminal(f"{name + ':':<13} {value}"))


def _checkpoints(trainer: Trainer) -> list[str]:
    savers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
    return [saver.best_model_path for saver in savers if saver.best_model_path]


def _config(trainer: Trainer) -> str:
    return f"--config {_short(f'{_folder(trainer)}/{CONFIG_FILE}')}"


def _folder(trainer: Trainer) -> str:
    folder = trainer.loggers[0].log_dir  # the file logger's
    return str(local_path(folder) or folder)


def _short(path: str | Path) -> str:
    """Return a path as the user would type it."""
    if "://" not in str(path) and (full := Path(path).absolute()).is_relative_to(Path.cwd()):
        path = full.relative_to(Path.cwd())
    return shlex.quote(str(path))
