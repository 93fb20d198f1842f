"""Any number of classes for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ext._core import InputError, logged_keys as keys
from lightning_ext.losses import MaskedBCEWithLogitsLoss, MaskedLossBase
from lightning_ext.modules._evaluation import Breakdown, Evaluation
from lightning_ext.modules._metrics import MetricInputs, MetricSet, Warn
from lightning_ext.modules._tasks._classes import ClassEvaluation, ClassTask, f1_scores
from lightning_ext.stats import Gather


class Multilabel(ClassTask):
    """Targets are 0 or 1, ``[batch, classes]``, with NaN or a mask where a label is unknown."""

    name = "multilabel"

    def default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        return MaskedBCEWithLogitsLoss(weight=weight, label_smoothing=smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def evaluation(
        self, loss: MaskedLossBase, metrics: Mapping[str, Metric], device: torch.device, warn: Warn
    ) -> Evaluation:
        metric_set = MetricSet(metrics, device, warn, own_get_tables=True)
        return _MultilabelEvaluation(self, loss, metric_set)


class _MultilabelEvaluation(ClassEvaluation):
    def __init__(self, task: ClassTask, loss: MaskedLossBase, metrics: MetricSet) -> None:
        super().__init__(task, loss, metrics)
        # How often each label was rightly predicted, was predicted, was present, and was known.
        self._counts = torch.zeros(4, len(task.labels), dtype=torch.int64)

    def _update(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        labels = self._task.labels
        if counted.shape != output.shape:
            raise InputError(
                f"{type(self._loss).__name__} scores a row's outputs together, but with "
                "task='multilabel' each label stands alone. Use MaskedBCEWithLogitsLoss, or "
                "task='multiclass'."
            )
        if output.shape[1:] != (len(labels),):
            raise InputError(
                f"forward gave shape {tuple(output.shape)}, but must give [batch, {len(labels)}]."
            )
        present = (target > 0.5) & counted
        self._metrics.update(MetricInputs(output, present.long(), counted, torch.sigmoid))
        answers = self._task.probabilities(output.float()), present.float(), counted.float()
        on_host = torch.stack(answers).cpu()  # the batch's one wait
        probability, (present, counted) = on_host[0], on_host[1:].bool()
        predicted = (probability > 0.5) & counted
        self._counts += torch.stack([predicted & present, predicted, present, counted]).sum(1)
        confidence = torch.where(present, 1 - probability, probability)[counted]
        cells = counted.nonzero()

        def names(index: int) -> tuple[str, str]:
            row, column = cells[index].tolist()
            yes, no = labels[column], f"not {labels[column]}"
            return (yes, no) if present[row, column] else (no, yes)

        self._keep_mistakes(batch, confidence.where(confidence > 0.5, 0), cells[:, :1], names)

    def scores(self, gather: Gather) -> dict[str, Tensor]:
        hits, predicted, support, known = self._all_counts(gather)
        wrong = predicted + support - 2 * hits
        return {
            keys.ACCURACY: (known - wrong).sum() / known.sum(),
            keys.MACRO_F1: f1_scores(hits, predicted, support).nan_to_num(0).mean(),
        } | super().scores(gather)

    def breakdown(self, gather: Gather) -> Breakdown:
        hits, predicted, support, _ = self._all_counts(gather)
        return self._tables(hits, predicted, support, gather)

    def _all_counts(self, gather: Gather) -> Tensor:
        return torch.tensor(gather(self._counts.tolist())).sum(0)
