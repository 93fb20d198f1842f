"""The loggers and callbacks that a run gets unasked."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_ext.callbacks import GradientFlowCheck, HistogramSummary, MovingAverageSummary
from lightning_ext.data._base import SequenceData
from lightning_ext.writers import JSONLogger
from lightning_ext.writers._records import METRICS_FILE

TRAINER_DEFAULTS = {"log_every_n_steps": 20, "enable_model_summary": False}
_MIN_EPOCHS, _MAX_EPOCHS, _ENOUGH_STEPS = 10, 50, 1000


def default_epochs(data: object) -> int:
    """Return how long to train: a small data set needs more passes to get enough steps."""
    if not isinstance(data, SequenceData):
        return _MIN_EPOCHS
    steps_per_epoch = math.ceil(len(data._examples("train").inputs) / data.batch_size)
    return min(max(math.ceil(_ENOUGH_STEPS / steps_per_epoch), _MIN_EPOCHS), _MAX_EPOCHS)


def with_default_loggers(given: Any, root: str | None, resumed: Path | None) -> list[Logger]:
    """Return the user's loggers behind a file logger, whose folder is the run's.

    Args:
        given: The Trainer's ``logger`` argument.
        root: The Trainer's ``default_root_dir``.
        resumed: The checkpoint that training goes on from. Its run goes on in the same folder.
    """
    loggers = [given] if isinstance(given, Logger) else given if isinstance(given, list) else []
    file_logger = next((logger for logger in loggers if isinstance(logger, CSVLogger)), None)
    if file_logger is None:
        folder = resumed.resolve().parent.parent if resumed else None
        if folder and not root and (folder / METRICS_FILE).exists():
            file_logger = JSONLogger(folder.parent, name="", version=folder.name)
        else:
            file_logger = JSONLogger(root or Path.cwd())
    loggers = [file_logger, *(logger for logger in loggers if logger is not file_logger)]
    has_tensorboard = any(isinstance(logger, TensorBoardLogger) for logger in loggers)
    if given is not False and not has_tensorboard and find_spec("tensorboard"):
        place = file_logger.save_dir, file_logger.name, file_logger.version
        loggers.append(TensorBoardLogger(*place, default_hp_metric=False))
    return loggers


def default_callbacks(given: list[Callback], *, epochs: int, checkpointing: bool) -> list[Callback]:
    """Return the callbacks for ``fit``, less those of a class that the user has given."""
    defaults = [
        MovingAverageSummary(),
        HistogramSummary(every_n_steps=1000, every_n_epochs=1),
        GradientFlowCheck(),
        # Both act after validation only, so a run without any needs no other set-up.
        EarlyStopping("val/loss", patience=max(5, epochs // 4), check_on_train_epoch_end=False),
    ]
    if checkpointing:
        named: dict[str, Any] = {"enable_version_counter": False}
        defaults += [
            ModelCheckpoint(
                filename="best", monitor="val/loss", save_on_train_epoch_end=False, **named
            ),
            ModelCheckpoint(filename="last", save_on_train_epoch_end=True, **named),
        ]
    # Periodic stands for the callback that it wraps.
    own = [getattr(callback, "callback", callback) for callback in given]
    return [d for d in defaults if not any(isinstance(callback, type(d)) for callback in own)]
