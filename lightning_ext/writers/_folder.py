"""A run's folder, and the side files that ``CSVLogger`` and ``JSONLogger`` get in it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_ext._core import local_path
from lightning_ext.stats import Histogram
from lightning_ext.writers._adapter import LoggerAdapter
from lightning_ext.writers._records import SUMMARIES_FILE, LinesFile, histogram_lines, line, strict
from lightning_ext.writers._values import Cell


def run_folder(trainer: Trainer) -> str:
    """Return the path or the URL of the run's folder, which may not exist yet. Call it on rank 0.

    That is the loggers' first ``log_dir``, a local one if there is any, or else the folder above
    the default checkpoints. Unlike ``trainer.log_dir``, it does not wait for the other ranks.
    """
    folders = [str(logger.log_dir) for logger in trainer.loggers if logger.log_dir]
    folder = next(filter(local_path, folders), folders[0] if folders else trainer.default_root_dir)
    if trainer.loggers and not folders:
        first = trainer.loggers[0]
        version = first.version if isinstance(first.version, str) else f"version_{first.version}"
        folder = f"{local_path(first.save_dir) or folder}/{first.name}/{version}"
    return str(local_path(folder) or folder)


def file_stem(name: str) -> str:
    """Return a short file name, safe on any system, that resembles ``name``."""
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-100:]


class FolderAdapter(LoggerAdapter, logger="lightning.pytorch.loggers.csv_logs.CSVLogger"):
    """Keeps scalars in the logger's own file, and all else beside it, where the report reads it."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        _ = logger.experiment  # it makes the folder, and would warn if it found ours there first
        self._file = LinesFile(f"{logger.log_dir}/{SUMMARIES_FILE}")

    def histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        named = {self._prefixed(name): found for name, found in histograms.items()}
        self._file.append(histogram_lines(named, step))

    def image(self, name: str, png: bytes, step: int) -> None:
        # The digest keeps apart names that differ only in characters that a file name cannot have.
        digest = hashlib.sha256(png).hexdigest()[:8]
        file = f"images/{file_stem(name)}-{step:08d}-{digest}.png"
        filesystem = get_filesystem(self.logger.log_dir)
        filesystem.makedirs(f"{self.logger.log_dir}/images", exist_ok=True)
        filesystem.pipe_file(f"{self.logger.log_dir}/{file}", png)
        self._append(step, "image", name, file=file)

    def text(self, name: str, text: str, step: int) -> None:
        self._append(step, "text", name, text=text)

    def table(
        self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], step: int
    ) -> None:
        cells = [[strict(cell) for cell in row] for row in rows]
        self._append(step, "table", name, columns=columns, rows=cells)

    def _append(self, step: int, kind: str, name: str, **fields: Any) -> None:
        self._file.append(line(step, kind=kind, name=self._prefixed(name), **fields))
