"""The loggers and callbacks that a run gets unasked."""

import math
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_ext._core import can_append, local_path, logged_keys
from lightning_ext.callbacks import default_callbacks
from lightning_ext.cli._resume import exists, folder_above
from lightning_ext.data import SequenceData, TextClassificationData
from lightning_ext.encoders import PretrainedEncoder
from lightning_ext.modules import SequenceClassifier, SequenceRegressor, TokenClassifier
from lightning_ext.writers import METRICS_FILE, JSONLogger

TRAINER_DEFAULTS = {
    "log_every_n_steps": 20,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
_MAX_EPOCHS = 50
# The fewest epochs, and the number of steps that a small data set gets more epochs to reach.
_USUAL, _FINE_TUNING = (10, 1000), (4, 500)
# The default text model overfits sooner, unless it has many classes to learn. These were chosen by
# cross-validation on TREC, Banking77, customer reviews and SICK.
_DEFAULT_TEXT_MODEL, _STEPS_PER_CLASS = (5, 400), 28


def default_epochs(model: object, data: object, batches_per_step: int = 1) -> int:
    """Return how long to train. ``batches_per_step`` counts all ranks' and all that accumulate."""
    if not isinstance(data, SequenceData) or "train" not in data._sources:
        return _USUAL[0]
    examples = data._examples("train")

    def epochs(fewest: int, steps: int, batches: int = 1) -> int:
        steps_per_epoch = math.ceil(len(examples.inputs) / (data.batch_size * batches))
        return min(max(math.ceil(steps / steps_per_epoch), fewest), _MAX_EPOCHS)

    encoder = getattr(model, "encoder", None)
    if isinstance(encoder, PretrainedEncoder) and encoder._chose_rate and not encoder._is_frozen:
        return epochs(*_FINE_TUNING)
    is_default = isinstance(model, SequenceClassifier | SequenceRegressor) and model._is_default()
    if is_default and isinstance(data, TextClassificationData):
        fewest, steps = _DEFAULT_TEXT_MODEL
        steps = max(steps, _STEPS_PER_CLASS * len(examples.classes))
        return min(epochs(fewest, steps, batches_per_step), epochs(*_USUAL))
    return epochs(*_USUAL)


def with_file_logger(given: Any, root: str | None, resumed: str | None) -> list[Logger]:
    """Return the user's loggers behind a file logger, whose folder is the run's.

    Args:
        given: The Trainer's ``logger`` argument.
        root: The Trainer's ``default_root_dir``.
        resumed: The checkpoint that training goes on from. Its run goes on in the same folder.
    """
    loggers = [given] if isinstance(given, Logger) else given if isinstance(given, list) else []
    file_logger = next((logger for logger in loggers if isinstance(logger, CSVLogger)), None)
    if file_logger is None:
        folder = folder_above(resumed) if resumed else ""
        if folder and _lies_in(folder, root) and exists(f"{folder}/{METRICS_FILE}"):
            above, version = os.path.split(folder)
            file_logger = JSONLogger(above, name="", version=version)
        else:
            file_logger = JSONLogger(root or ".")
    return [file_logger, *(logger for logger in loggers if logger is not file_logger)]


def _lies_in(folder: str, root: str | None) -> bool:
    local = local_path(root)
    return root is None or Path(folder).is_relative_to(local.resolve() if local else root)


def tensorboard_beside(loggers: list[Any]) -> list[Logger]:
    """Return a logger for the first one's folder, if TensorBoard is there and can write to it."""
    first = loggers[0]
    if any(isinstance(logger, TensorBoardLogger) for logger in loggers):
        return []
    if not find_spec("tensorboard") or not can_append(first.root_dir):
        return []
    return [TensorBoardLogger(first.save_dir, first.name, first.version, default_hp_metric=False)]


def score_to_follow(model: Any, data: object, resumed: dict[str, Any]) -> tuple[str, str]:
    """Return the key that decides the best checkpoint and early stopping, and its mode."""
    by_loss = logged_keys.VAL_LOSS, "min"
    if any(f"'monitor': '{by_loss[0]}'" in key for key in resumed.get("callbacks", ())):
        return by_loss  # a run keeps what it began with, so that its best checkpoint stays
    if not isinstance(model, TokenClassifier) or not isinstance(data, SequenceData):
        return by_loss
    labels = model.data_spec.labels
    if labels is None and "train" in data._sources:
        labels = tuple(data._examples("train").classes)
    return replace(model._task, labels=labels or ()).monitor()


def callbacks_for_fit(
    given: list[Callback], *, monitor: tuple[str, str], epochs: int, checkpointing: bool
) -> list[Callback]:
    """Return the callbacks for ``fit``, less those of a class that the user has given."""
    score, mode = monitor
    defaults: list[Callback] = [
        *default_callbacks(),
        # Both act after validation only, so a run without any needs no other set-up.
        EarlyStopping(
            score, mode=mode, patience=max(5, epochs // 4), check_on_train_epoch_end=False
        ),
    ]
    if checkpointing:
        named: dict[str, Any] = {"enable_version_counter": False}
        defaults += [
            ModelCheckpoint(
                filename="best",
                monitor=score,
                mode=mode,
                save_on_train_epoch_end=False,
                **named,
            ),
            ModelCheckpoint(filename="last", save_on_train_epoch_end=True, **named),
        ]
    # Periodic stands for the callback that it wraps.
    own = [getattr(callback, "callback", callback) for callback in given]
    return [d for d in defaults if not any(isinstance(callback, type(d)) for callback in own)]
