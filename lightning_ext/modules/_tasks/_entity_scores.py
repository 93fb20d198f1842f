"""Precision, recall and F1 over whole entities."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ext._core import logged_keys as keys
from lightning_ext.losses import MaskedLossBase, at_least_float32
from lightning_ext.modules._evaluation import Breakdown
from lightning_ext.modules._metrics import MetricInputs, MetricSet
from lightning_ext.modules._tasks._classes import ClassTask
from lightning_ext.modules._tasks._multiclass import MulticlassEvaluation
from lightning_ext.modules._tasks._tag_decoding import TagDecoder
from lightning_ext.stats import Gather
from lightning_ext.text import spans

_COLUMNS = ("type", "precision", "recall", "f1", "support")
_JUST_BELOW = 1e-3


class EntityEvaluation(MulticlassEvaluation):
    """Decodes each row's words on the host. Its base scores those tags one by one.

    Args:
        task: The model's.
        loss: Likewise.
        metrics: The user's, which stay on the device and get the logits as they are.
        no_metrics: An empty set, for the base.
        decoder: For the task's labels.
    """

    def __init__(
        self,
        task: ClassTask,
        loss: MaskedLossBase,
        metrics: MetricSet,
        no_metrics: MetricSet,
        decoder: TagDecoder,
    ) -> None:
        super().__init__(task, loss, no_metrics)
        self._own_metrics, self._decoder = metrics, decoder
        self._entities: Counter[tuple[str, str]] = Counter()  # by type, and what is counted

    def _update(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        missing = len(self._decoder.tags) - output.shape[-1]
        if counted.shape != output.shape[:-1] or missing < 0:
            return super()._update(batch, output, target, counted)  # which says what is wrong
        target = target.float().argmax(-1) if target.ndim > counted.ndim else target.long()
        to_probabilities = self._task.probabilities
        self._own_metrics.update(
            MetricInputs(output, target, counted, to_probabilities, positions=True)
        )
        wide = at_least_float32(output.dtype)
        parts = output, target.unsqueeze(-1), counted.unsqueeze(-1)
        on_host = torch.cat([part.to(wide) for part in parts], -1).cpu()  # the batch's one wait
        output = F.pad(on_host[..., :-2], (0, missing), value=-torch.inf)
        target, counted = on_host[..., -2].long(), on_host[..., -1].bool()

        sizes = counted.unsqueeze(-1).flatten(1).sum(1).tolist()
        logits = output[counted]
        decoded = [self._decoder.classes(p.numpy()) for p in to_probabilities(logits).split(sizes)]
        output[counted] = _with_top(logits, [index for row in decoded for index in row])
        super()._update(batch, output, target, counted)
        for labels, classes in zip(target[counted].split(sizes), decoded, strict=True):
            self._count(labels.tolist(), classes)
        return None

    def _count(self, labels: Sequence[int], classes: Sequence[int]) -> None:
        tags = self._decoder.tags
        true, predicted = ({*spans(tags[index] for index in row)} for row in (labels, classes))
        for what, found in (("hits", true & predicted), ("predicted", predicted), ("true", true)):
            self._entities.update((span.type, what) for span in found)

    def scores(self, gather: Gather) -> dict[str, Tensor]:
        totals = map(sum, zip(*self._by_type(gather).values(), strict=True))
        names = keys.ENTITY_PRECISION, keys.ENTITY_RECALL, keys.ENTITY_F1
        entities = dict(zip(names, map(torch.tensor, _shares(*totals)), strict=True))
        return super().scores(gather) | entities | self._own_metrics.compute()

    def breakdown(self, gather: Gather) -> Breakdown:
        rows = [
            (kind, *(round(share, 4) for share in _shares(hits, predicted, true)), true)
            for kind, (hits, predicted, true) in self._by_type(gather).items()
        ]
        breakdown = super().breakdown(gather)
        breakdown.tables[keys.PER_ENTITY] = _COLUMNS, rows
        return breakdown

    def _by_type(self, gather: Gather) -> dict[str, tuple[int, int, int]]:
        counts: Counter[tuple[str, str]] = sum(gather(self._entities), Counter())
        return {
            kind: (counts[kind, "hits"], counts[kind, "predicted"], counts[kind, "true"])
            for kind in self._decoder.types
        }


def _shares(hits: int, predicted: int, true: int) -> tuple[float, float, float]:
    """Return precision, recall and F1. As in seqeval, a share of nothing is 0."""
    return hits / max(predicted, 1), hits / max(true, 1), 2 * hits / max(predicted + true, 1)


def _with_top(logits: Tensor, classes: list[int]) -> Tensor:
    """Return ``[words, classes]`` with any logit that beats a word's class put just below it."""
    index = torch.tensor(classes, dtype=torch.long).unsqueeze(1)
    chosen = logits.gather(1, index)
    return logits.minimum(chosen - _JUST_BELOW).scatter(1, index, chosen)
