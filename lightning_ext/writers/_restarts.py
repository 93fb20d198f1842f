"""Note where a fit starts in a folder that has been used, since its files are only added to."""

import time
from contextlib import suppress

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_ext._core import local_path
from lightning_ext._lightning import resumed_step
from lightning_ext.writers._records import (
    METRICS_FILE,
    RESTARTS_FILE,
    SETUP_FILE,
    SUMMARIES_FILE,
    LinesFile,
    line,
)


def note_restart(trainer: Trainer, folder: str) -> None:
    """Record from which step on this fit replaces an earlier one. Only its first call acts."""
    folder = str(local.resolve()) if (local := local_path(folder)) else folder.rstrip("/")
    noted = vars(trainer).setdefault("_lightning_ext_folders", set())
    if trainer.state.fn != "fit" or folder in noted:
        return
    noted.add(folder)
    with suppress(OSError, KeyError):  # a record must not end a fit
        store = get_filesystem(folder)
        paths = {name: f"{folder}/{name}" for name in (METRICS_FILE, SUMMARIES_FILE)}
        sizes = {name: store.size(path) for name, path in paths.items() if store.exists(path)}
        # Without a setup file, metrics.jsonl holds what was logged ahead of the first fit.
        was_fitted = any(store.exists(f"{folder}/{name}") for name in (SETUP_FILE, RESTARTS_FILE))
        if was_fitted or (METRICS_FILE not in sizes and any(sizes.values())):
            # A checkpoint may have been saved on its stored step, after that was logged.
            step = 0 if trainer.ckpt_path is None else resumed_step(trainer) + 1
            record = line(step, time=time.time(), sizes=sizes)
            LinesFile(f"{folder}/{RESTARTS_FILE}").append(record)
