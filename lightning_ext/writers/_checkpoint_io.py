"""Write checkpoints so that a kill or a full disk loses none, and says so."""

import glob
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_ext._utils.errors import InputError
from lightning_ext._utils.files import check_crc, local_path, replacing


class SafeCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that keeps the previous checkpoint until the new one is on the disk.

    Lightning's default writes to the temporary folder and copies the result over the old file, and
    ignores a folder that it may not write to. This writes beside the file and renames it, raises
    if that fails, and verifies the checksums when it loads.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(plugins=[SafeCheckpointIO()])
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        local = local_path(path)
        if local is None or storage_options is not None:  # a store shows an upload once it is whole
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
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
