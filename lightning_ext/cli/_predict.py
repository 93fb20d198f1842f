"""Collect predictions from all ranks, and write them in the order of the input."""

import csv
import os
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_ext._core import InputError, inert_cell, replacing
from lightning_ext._lightning import datamodule_of, gather_for
from lightning_ext.data import (
    TextClassificationData,
    TokenClassificationData,
)
from lightning_ext.modules import TokenClassifier


class PredictionFile(BasePredictionWriter):
    """Writes a CSV file, with the columns of the model's task."""

    def __init__(self, path: Path) -> None:
        super().__init__("batch")
        self.path = path
        self._rows: dict[tuple[int, int], Any] = {}

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        if not isinstance(prediction, Tensor):
            raise InputError(
                f"predict_step returned a {type(prediction).__name__}, but only a tensor can be "
                "written to a CSV file. Call trainer.predict from Python instead."
            )
        rows = pl_module._task.decode(prediction, _inputs(trainer))
        # An iterable data set has no indices, so its rows keep the order that they came in.
        world = trainer.world_size
        indices = batch_indices or count(len(self._rows) * world + trainer.global_rank, world)
        self._rows.update(((dataloader_idx, i), row) for i, row in zip(indices, rows, strict=False))

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        merged = {key: row for part in gather_for(trainer)(self._rows) for key, row in part.items()}
        if not trainer.is_global_zero:
            return
        rows = [merged[key] for key in sorted(merged)]
        write_predictions(
            self.path, *pl_module._current_task().prediction_table(rows, _inputs(trainer))
        )
        print(f"\nPredictions: {self.path}")


def _inputs(trainer: Trainer) -> Sequence[Any] | None:
    """Return the texts or sentences that the model's task can show beside its answers."""
    model, data = trainer.lightning_module, datamodule_of(trainer)
    if isinstance(model, TokenClassifier):
        return data._whole_predict_sentences if isinstance(data, TokenClassificationData) else None
    return data.predict_texts if isinstance(data, TextClassificationData) else None


def write_predictions(
    path: str | os.PathLike[str], columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Write a CSV file such that a spreadsheet shows each cell as it is.

    An earlier file at ``path`` stays whole until the new one is complete.
    """
    cells = (
        [
            inert_cell(
                ", ".join(cell) if isinstance(cell, list) else cell,
                numbers_too=name.endswith("text"),
            )
            for name, cell in zip(columns, row, strict=False)
        ]
        for row in rows
    )
    try:
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        with replacing(Path(path)) as new, new.open("w", encoding="utf-8-sig", newline="") as file:
            # Quoting every text keeps it one cell where Excel splits at semicolons.
            file.write(",".join(columns) + "\r\n")
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. Close it if a spreadsheet has "
            "it open, or choose another path."
        ) from error
