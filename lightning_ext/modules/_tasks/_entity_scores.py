"""Precision, recall and F1 over whole entities."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ext._core import logged_keys as keys
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._evaluation import Breakdown
from lightning_ext.modules._metrics import MetricSet
from lightning_ext.modules._tasks._classes import ClassTask
from lightning_ext.modules._tasks._multiclass import MulticlassEvaluation
from lightning_ext.modules._tasks._tag_decoding import TagDecoder
from lightning_ext.stats import Gather
from lightning_ext.text import spans

_COLUMNS = ("type", "precision", "recall", "f1", "support")


class EntityEvaluation(MulticlassEvaluation):
    """Decodes each row's words on the host. Its base scores those tags one by one."""

    def __init__(
        self, task: ClassTask, loss: MaskedLossBase, metrics: MetricSet, decoder: TagDecoder
    ) -> None:
        super().__init__(task, loss, metrics)
        self._decoder = decoder
        self._entities: Counter[tuple[str, str]] = Counter()  # by type, and what is counted

    def _answer(self, logits: Tensor, label: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        sizes = counted.unsqueeze(-1).flatten(1).sum(1).tolist()
        answers: list[int] = []
        for row, labels in zip(logits.softmax(1).split(sizes), label.split(sizes), strict=True):
            answers += (classes := self._decoder.classes(row.numpy()))
            self._count(labels.tolist(), classes)
        confidence, likeliest = super()._answer(logits, label, counted)
        predicted = torch.tensor(answers)
        # A tag that decoding has changed is no confident mistake.
        return confidence.where(predicted == likeliest, 0), predicted

    def _count(self, labels: Sequence[int], classes: Sequence[int]) -> None:
        tags = self._decoder.tags
        true, predicted = ({*spans(tags[index] for index in row)} for row in (labels, classes))
        for what, found in (("hits", true & predicted), ("predicted", predicted), ("true", true)):
            self._entities.update((span.type, what) for span in found)

    def scores(self, gather: Gather) -> dict[str, Tensor]:
        totals = map(sum, zip(*self._by_type(gather).values(), strict=True))
        names = keys.ENTITY_PRECISION, keys.ENTITY_RECALL, keys.ENTITY_F1
        entities = dict(zip(names, map(torch.tensor, _shares(*totals)), strict=True))
        return entities | super().scores(gather)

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
