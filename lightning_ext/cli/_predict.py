"""Collect predictions from all ranks, and write them in the order of the input."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_ext._core import InputError
from lightning_ext._lightning import datamodule_of, gather_for
from lightning_ext.data import (
    TextClassificationData,
    TokenClassificationData,
    write_predictions,
    write_rows,
)
from lightning_ext.modules import SequenceClassifier, TokenClassifier


class PredictionFile(BasePredictionWriter):
    """Writes a CSV file: labels for a text or feature classifier, and raw outputs otherwise."""

    def __init__(self, path: Path) -> None:
        super().__init__("batch")
        self.path = path
        self._rows: dict[tuple[int, int], Any] = {}

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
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
        if _gives_labels(trainer):
            probabilities, classes = prediction.float().softmax(-1).max(-1)
            rows = list(zip(classes.tolist(), probabilities.tolist(), strict=True))
        else:
            rows = prediction.unsqueeze(-1).flatten(1).tolist()
        # An iterable data set has no indices, so its rows keep the order that they came in.
        world = trainer.world_size
        indices = batch_indices or count(len(self._rows) * world + trainer.global_rank, world)
        self._rows.update(((dataloader_idx, i), row) for i, row in zip(indices, rows, strict=False))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        merged = {key: row for part in gather_for(trainer)(self._rows) for key, row in part.items()}
        if not trainer.is_global_zero:
            return
        rows = [merged[key] for key in sorted(merged)]
        if _gives_labels(trainer):
            answers = _answers(pl_module, datamodule_of(trainer), rows)
            write_predictions(self.path, *zip(*answers, strict=True))
        else:
            width = max(map(len, rows), default=0)
            write_rows(self.path, [f"output_{column}" for column in range(width)], rows)
        print(f"\nPredictions: {self.path}")


def _gives_labels(trainer: Trainer) -> bool:
    model = trainer.lightning_module
    if isinstance(model, TokenClassifier):
        return isinstance(datamodule_of(trainer), TokenClassificationData)
    return isinstance(model, SequenceClassifier) and model.task == "multiclass"


def _answers(model: Any, data: Any, rows: list[Any]) -> Iterator[tuple[str, str, float]]:
    """Yield a text, label and probability for each input row, which in tagging is a word."""
    labels = model.labels
    if isinstance(model, SequenceClassifier):
        has_texts = isinstance(data, TextClassificationData)
        texts = data.predict_texts if has_texts else [f"row {i}" for i in range(len(rows))]
        for text, (label, probability) in zip(texts, rows, strict=False):
            yield text, labels[label], probability
        return
    sentences = data.predict_sentences
    starts = model._tokenizer().encode_words(sentences).word_positions()
    for words, positions, (classes, probabilities) in zip(sentences, starts, rows, strict=False):
        for index, word in enumerate(words):
            at = positions.get(index)
            yield (word, "", 0.0) if at is None else (word, labels[classes[at]], probabilities[at])
