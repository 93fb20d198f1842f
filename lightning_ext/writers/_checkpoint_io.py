"""Write checkpoints so that a kill or a full disk loses none, and says so."""

import glob
import io
import tempfile
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_ext._compat.lightning import is_trial
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.files import check_crc, local_path, replacing


class SafeCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that keeps the previous checkpoint until the new one is on the disk.

    Lightning's default writes to the temporary folder and copies the result over the old file, and
    ignores a folder that it may not write to. This writes beside the file and renames it, raises
    if that fails, and verifies the checksums when it loads. A `MaskedLossModule` gets it unasked.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(plugins=[SafeCheckpointIO()])
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)  # which refuses them
        try:
            if (local := local_path(path)) is None:
                _upload(checkpoint, str(path))
                return
            for left_by_a_kill in local.parent.glob(f".{glob.escape(local.name)}.*.partial"):
                left_by_a_kill.unlink(missing_ok=True)
            with replacing(local) as partial, partial.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # torch wraps it
            if not isinstance(cause, OSError):
                raise
            raise InputError(
                f"The checkpoint {path} cannot be written: {cause.strerror or cause}. Any earlier "
                "one there is still intact."
            ) from error

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with fsspec.open(str(path), expand=False) as file:
            check_crc(file, path)
        return super().load_checkpoint(path, *args, **kwargs)


def _upload(checkpoint: dict[str, Any], url: str) -> None:
    """Write in a transaction, so that the store shows the file only once it is whole."""
    content, (store, path) = io.BytesIO(), fsspec.core.url_to_fs(url)
    torch.save(checkpoint, content)
    store.makedirs(path.rpartition("/")[0], exist_ok=True)
    with store.transaction, store.open(path, "wb") as file:
        file.write(content.getbuffer())


def check_checkpoint_folders(trainer: Trainer) -> None:
    """Refuse a local folder that a checkpoint callback could not write to. Call it on all ranks."""
    savers: list[Any] = trainer.checkpoint_callbacks
    active = [s for s in savers if getattr(s, "save_top_k", 0) or getattr(s, "save_last", None)]
    if not active or is_trial(trainer):
        return
    fault = None
    for folder in filter(None, (local_path(s.dirpath) for s in active if trainer.is_global_zero)):
        try:
            nearest = next(place for place in (folder, *folder.parents) if place.exists())
            tempfile.NamedTemporaryFile(dir=nearest).close()
        except OSError as error:
            fault = f"Checkpoints cannot be written to {folder}: {error.strerror or error}."
    if fault := trainer.strategy.broadcast(fault):
        raise InputError(f"{fault} Choose another default_root_dir or dirpath.")
