"""A classifier's scores, its per-class table, its confusions and its most confident mistakes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
    MultilabelAccuracy,
    MultilabelF1Score,
    MultilabelStatScores,
)

from lightning_ext._lightning import gather_for
from lightning_ext.modules._confusion_picture import draw_confusion
from lightning_ext.modules._evaluation import Evaluation, Report, compute

MISSING = -100
"""What multi-label metrics get in place of a label that does not count."""

_NUM_MISTAKES = 25
_LONGEST_INPUT = 300
_MISTAKE_COLUMNS = ("input", "label", "predicted", "probability")

NameInput = Callable[[Any, list[int]], str | None]


class ClassEvaluation(Evaluation):
    """For one class a row, or one class a position.

    Args:
        metrics: The user's own.
        device: Where the batches are.
        labels: The class names.
        name_input: Returns the text at a position of a batch, if there is any.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        device: torch.device,
        labels: Sequence[str],
        name_input: NameInput,
    ) -> None:
        scores, counts = self._make_metrics(len(labels))
        super().__init__({**scores, **metrics}, device)
        self._counts = counts.to(device)
        self._labels = labels
        self._name_input = name_input
        self._mistakes: list[tuple[str | int, str, str, float]] = []
        self._rows_seen = 0

    def _make_metrics(self, classes: int) -> tuple[dict[str, Metric], Metric]:
        scores = {
            "accuracy": MulticlassAccuracy(classes, average="micro", validate_args=False),
            "macro_f1": MulticlassF1Score(classes, average="macro", validate_args=False),
        }
        return dict(scores), MulticlassConfusionMatrix(classes, validate_args=False)

    def add(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        if counted.any():
            logits, label = output[counted].float(), target[counted]
            label = label.float().argmax(1) if label.ndim > 1 else label.long()
            probabilities = logits.softmax(1)
            self._update(probabilities, label)
            self._counts.update(probabilities, label)
            confidence, predicted = probabilities.max(1)
            self._keep_mistakes(
                batch,
                confidence.where(predicted != label, 0),
                counted.nonzero(),
                lambda i: (self._labels[int(label[i])], self._labels[int(predicted[i])]),
            )
        self._rows_seen += len(output)

    def _keep_mistakes(
        self,
        batch: Any,
        confidence: Tensor,
        positions: Tensor,
        names: Callable[[int], tuple[str, str]],
    ) -> None:
        """Keep the most confident mistakes so far. ``confidence`` is 0 for a right answer."""
        values, indices = confidence.topk(min(_NUM_MISTAKES, len(confidence)))
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            if not value > (self._mistakes[-1][3] if len(self._mistakes) == _NUM_MISTAKES else 0):
                break
            position = positions[index].tolist()
            text = self._name_input(batch, position)
            name = self._rows_seen + position[0] if text is None else text[:_LONGEST_INPUT]
            self._mistakes = _most_confident([*self._mistakes, (name, *names(index), value)])

    def report(self, trainer: Trainer) -> Report:
        matrix = compute(self._counts).cpu()
        report = self._tables(matrix.diag(), matrix.sum(0), matrix.sum(1), trainer)
        cells = zip(matrix.nonzero().tolist(), matrix[matrix > 0].tolist(), strict=True)
        rows = [(self._labels[i], self._labels[j], count) for (i, j), count in cells]
        report.tables["confusion"] = (("label", "predicted", "count"), rows)
        report.pictures["confusion_matrix"] = partial(draw_confusion, matrix.numpy(), self._labels)
        return report

    def _tables(self, hits: Tensor, predicted: Tensor, support: Tensor, trainer: Trainer) -> Report:
        columns = [hits / predicted, hits / support, 2 * hits / (predicted + support)]
        shares = [column.nan_to_num(0).double().round(decimals=4).tolist() for column in columns]
        per_class = list(zip(self._labels, *shares, support.tolist(), strict=True))

        def located(name: str | int) -> str:  # ranks are dealt the rows in turn
            if isinstance(name, str):
                return name
            return f"row {name * trainer.world_size + trainer.global_rank}"

        local = [(located(name), *rest) for name, *rest in self._mistakes]
        mistakes = _most_confident(list(chain.from_iterable(gather_for(trainer)(local))))
        return Report(
            {
                "per_class": (("class", "precision", "recall", "f1", "support"), per_class),
                "mistakes": (_MISTAKE_COLUMNS, [(*row[:3], round(row[3], 4)) for row in mistakes]),
            }
        )


class MultilabelEvaluation(ClassEvaluation):
    """For any number of classes a row. Metrics get probabilities, and `MISSING` targets."""

    def _make_metrics(self, classes: int) -> tuple[dict[str, Metric], Metric]:
        options: dict[str, Any] = {"ignore_index": MISSING, "validate_args": False}
        scores = {
            "accuracy": MultilabelAccuracy(classes, average="micro", **options),
            "macro_f1": MultilabelF1Score(classes, average="macro", **options),
        }
        return dict(scores), MultilabelStatScores(classes, average=None, **options)

    def add(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        if counted.any():
            # Given logits that all lie in [0, 1], torchmetrics would take them for probabilities.
            probability = output.float().sigmoid().where(counted, 0)
            present = target > 0.5
            label = present.long().where(counted, MISSING)
            self._update(probability, label)
            self._counts.update(probability, label)
            confidence = torch.where(present, 1 - probability, probability)[counted]
            cells = counted.nonzero()

            def names(index: int) -> tuple[str, str]:
                row, column = cells[index].tolist()
                yes, no = self._labels[column], f"not {self._labels[column]}"
                return (yes, no) if present[row, column] else (no, yes)

            self._keep_mistakes(batch, confidence.where(confidence > 0.5, 0), cells[:, :1], names)
        self._rows_seen += len(output)

    def report(self, trainer: Trainer) -> Report:
        hits, false_alarms, _, _, support = compute(self._counts).cpu().view(-1, 5).unbind(1)
        return self._tables(hits, hits + false_alarms, support, trainer)


def _most_confident(mistakes: list[Any]) -> list[Any]:
    return sorted(mistakes, key=lambda mistake: -mistake[3])[:_NUM_MISTAKES]
