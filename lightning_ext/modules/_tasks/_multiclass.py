"""One class for each row."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ext._core import (
    IGNORED,
    InputError,
    align_mask,
    derived,
    host_copies,
    logged_keys as keys,
)
from lightning_ext.losses import (
    MaskedCrossEntropyLoss,
    MaskedLossBase,
    at_least_float32,
    first_outside,
)
from lightning_ext.modules._batches import Parts
from lightning_ext.modules._evaluation import Breakdown, Evaluation
from lightning_ext.modules._metrics import MetricInputs, MetricSet, Warn
from lightning_ext.modules._tasks._base import Table
from lightning_ext.modules._tasks._classes import ClassEvaluation, ClassTask, f1_scores
from lightning_ext.modules._tasks._confusion_picture import draw_confusion
from lightning_ext.stats import Gather
from lightning_ext.text import TaskName

PREDICTION_COLUMNS = ("text", "label", "probability")


class Multiclass(ClassTask):
    """Targets are class indices ``[batch]``, or probabilities ``[batch, classes]``."""

    name: ClassVar[TaskName] = "multiclass"

    def default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        return MaskedCrossEntropyLoss(weight, label_smoothing=smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def prepare(self, parts: Parts, loss: Any, padding: Callable[[], Tensor | None]) -> Parts:
        is_soft = parts.target.shape[1:] == (len(self.labels),)
        known = host_copies(parts.target, parts.mask) if is_soft else None
        if known and isinstance(loss, MaskedCrossEntropyLoss):
            _check_sums(*known)
        return without_ignored(parts, loss)

    def evaluation(
        self, loss: MaskedLossBase, metrics: Mapping[str, Metric], device: torch.device, warn: Warn
    ) -> Evaluation:
        return MulticlassEvaluation(self, loss, MetricSet(metrics, device, warn))

    def decode(self, output: Tensor, inputs: Sequence[Any] | None) -> list[Any]:
        probabilities, classes = self.probabilities(output.float()).max(-1)
        return list(zip(classes.tolist(), probabilities.tolist(), strict=True))

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        texts = [f"row {index}" for index in range(len(decoded))] if inputs is None else inputs
        return PREDICTION_COLUMNS, [
            (text, self.labels[label], round(probability, 6))
            for text, (label, probability) in zip(texts, decoded, strict=False)
        ]


def _check_sums(target: Tensor, mask: Tensor | None) -> None:
    keep = None if mask is None else align_mask(mask, target.shape[:1], to="the batch")
    if total := first_outside(target.sum(1), keep, -math.inf, 1.05):
        raise InputError(
            f"A row of targets adds up to {total:g}, but class probabilities add up to 1. For "
            "several labels a row, pass task='multilabel'."
        )


def within(keep: Tensor, mask: Tensor | None) -> Tensor:
    """Return the targets that both ``keep`` and the batch's own mask let count."""
    return keep if mask is None else keep & align_mask(mask, keep.shape, to="targets")


def without_ignored(parts: Parts, loss: Any) -> Parts:
    """Mask the labels of -100 for a loss of the user's own, which does not know what they mean."""
    inputs, target, mask = parts
    if isinstance(loss, MaskedCrossEntropyLoss) or target.dtype != torch.int64:
        return parts
    return Parts(inputs, target, derived(lambda t, m: within(t != IGNORED, m), target, mask))


class MulticlassEvaluation(ClassEvaluation):
    """Counts the pairs of label and prediction that occur. A matrix of all would be quadratic."""

    def __init__(self, task: ClassTask, loss: MaskedLossBase, metrics: MetricSet) -> None:
        super().__init__(task, loss, metrics)
        self._pairs: Counter[tuple[int, int]] = Counter()

    def _update(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        labels = self._task.labels
        if counted.shape != output.shape[:-1]:
            raise InputError(
                f"{type(self._loss).__name__} scores each output by itself, but this task takes "
                "one of the classes as its answer. Use MaskedCrossEntropyLoss. For several labels "
                "a row pass task='multilabel', and for numbers subclass MaskedLossModule."
            )
        if output.shape[-1] > len(labels):
            raise InputError(
                f"forward gave {output.shape[-1]} logits, but the model has {len(labels)} classes."
            )
        target = target.float().argmax(-1) if target.ndim > counted.ndim else target.long()
        to_probabilities = self._task.probabilities
        self._metrics.update(
            MetricInputs(output, target, counted, to_probabilities, positions=True)
        )
        wide = at_least_float32(output.dtype)
        answers = *to_probabilities(output.to(wide)).max(-1), target, counted
        on_host = torch.stack([part.to(wide) for part in answers]).cpu()  # the batch's one wait
        counted = on_host[-1].bool()
        if not counted.any():
            return
        confidence, predicted, label, _ = on_host[:, counted]
        pairs = list(zip(label.long().tolist(), predicted.long().tolist(), strict=True))
        if not 0 <= min(pairs)[0] <= max(pairs)[0] < len(labels):
            raise InputError(f"targets holds a label that is not from 0 to {len(labels) - 1}.")
        self._pairs.update(pairs)
        self._keep_mistakes(
            batch,
            confidence.where(predicted != label, 0),
            counted.nonzero(),
            lambda index: (labels[pairs[index][0]], labels[pairs[index][1]]),
        )

    def scores(self, gather: Gather) -> dict[str, Tensor]:
        hits, predicted, support = self._by_class(self._all_pairs(gather))
        return {
            keys.ACCURACY: hits.sum() / support.sum(),
            keys.MACRO_F1: f1_scores(hits, predicted, support).nanmean(),
        } | super().scores(gather)

    def breakdown(self, gather: Gather) -> Breakdown:
        pairs, labels = self._all_pairs(gather), self._task.labels
        breakdown = self._tables(*self._by_class(pairs), gather)
        rows = [(labels[label], labels[answer], count) for (label, answer), count in pairs.items()]
        breakdown.tables[keys.CONFUSION] = ("label", "predicted", "count"), rows
        breakdown.pictures[keys.CONFUSION_PICTURE] = partial(draw_confusion, pairs, labels)
        return breakdown

    def _all_pairs(self, gather: Gather) -> dict[tuple[int, int], int]:
        return dict(sorted(sum(gather(self._pairs), Counter()).items()))

    def _by_class(self, pairs: dict[tuple[int, int], int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return how often each class was rightly predicted, was predicted, and was the label."""
        hits, predicted, support = ([0] * len(self._task.labels) for _ in range(3))
        for (label, answer), count in pairs.items():
            hits[label] += count * (label == answer)
            predicted[answer] += count
            support[label] += count
        return torch.tensor(hits), torch.tensor(predicted), torch.tensor(support)
