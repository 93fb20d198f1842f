"""Score the test rows at the end of a fit, with the checkpoint that validation has chosen."""

import csv
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger

from lightning_ext._core import overrides, read_file, write_file
from lightning_ext._lightning import callbacks_of, gather_for, is_trial
from lightning_ext.cli._record import checkpoints, speaks
from lightning_ext.cli._resume import Resumable, exists
from lightning_ext.data import SequenceData
from lightning_ext.writers import JSONLogger


def has_test_rows(data: object, arguments: Mapping[str, Any]) -> bool:
    """Say whether a DataModule was given any. A ``test_dataloader`` alone is no sign of that."""
    if isinstance(data, SequenceData) and "test" in data._sources:
        return True
    is_given = bool(arguments.get("test_file") or arguments.get("test"))
    return is_given and overrides(data, LightningDataModule, "test_dataloader")


def score_best(
    trainer: Trainer, model: LightningModule, data: Any, weights_only: bool | None
) -> dict[str, float]:
    """Test the best checkpoint, or the final weights if none was saved. Call it on every rank."""
    gather = gather_for(trainer)
    signalled = any(isinstance(c, Resumable) and c.signalled for c in callbacks_of(trainer))
    # Once the first rank has answered, it has written the file.
    ranks = gather((signalled or trainer.received_sigterm, checkpoints(trainer)))
    if is_trial(trainer) or any(stops for stops, _ in ranks):
        return {}
    path = next(iter(ranks[0][1]), None)
    if path is not None and not all(gather(exists(path))):
        return _not_scored(trainer, f"{path} is not there for every rank")
    try:
        _keep_csv_rows(trainer)
        by_loader = trainer.test(
            model, datamodule=data, ckpt_path=path, verbose=False, weights_only=weights_only
        )
    except Exception as error:  # the model is trained and saved, and its outcome is still to print
        return _not_scored(trainer, f"{type(error).__name__}: {error}")
    return {name: score for scores in by_loader for name, score in scores.items()}


def _not_scored(trainer: Trainer, reason: str) -> dict[str, float]:
    if speaks(trainer):
        warnings.warn(
            f"The fit is complete, but the test rows were not scored ({reason}). To try again, "
            "run lightning-ext test.",
            stacklevel=1,
        )
    return {}


def _keep_csv_rows(trainer: Trainer) -> None:
    """After a fit in spawned processes, a ``CSVLogger`` would delete its file when next used."""
    for logger in trainer.loggers if speaks(trainer) else ():
        if isinstance(logger, CSVLogger) and not isinstance(logger, JSONLogger):
            path = f"{logger.log_dir}/metrics.csv"
            if (rows := read_file(path)) and not logger.experiment.metrics_keys:
                write_file(path, rows)
                logger.experiment.metrics_keys = next(csv.reader(rows.decode().splitlines()))
