"""What the tasks with named classes share: scores by class, and the most confident mistakes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from lightning_ext._core import InputError, logged_keys as keys, to_host
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedLossBase
from lightning_ext.modules._batches import padded_sequences
from lightning_ext.modules._evaluation import Breakdown, Evaluation
from lightning_ext.modules._metrics import MetricSet
from lightning_ext.modules._tasks._base import Task
from lightning_ext.stats import Gather
from lightning_ext.text import Tokenizer

_NUM_MISTAKES = 25
_LONGEST_INPUT = 300
_MISTAKE_COLUMNS = ("input", "label", "predicted", "probability")
_CLASS_COLUMNS = ("class", "precision", "recall", "f1", "support")


@dataclass(frozen=True)
class ClassTask(Task, ABC):
    """A task whose outputs are logits, with classes last.

    Attributes:
        labels: The class names, once they are known.
        tokenizer: For a model of text.
    """

    labels: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None

    @abstractmethod
    def default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        """Return the loss for a model that is given none."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's probability."""

    def check_classes(self, loss: MaskedLossBase) -> None:
        """Refuse a number of classes that the loss cannot train."""
        if not self.labels or not isinstance(loss, MaskedCrossEntropyLoss):
            return
        if len(self.labels) == 1:
            raise InputError(
                "num_classes is 1, so every answer would be right. For yes or no, use two classes, "
                "or one with task='multilabel'."
            )
        if loss.weight is not None and loss.weight.shape != (len(self.labels),):
            raise InputError(
                f"class_weights holds {loss.weight.numel()} weights, but there are "
                f"{len(self.labels)} classes: {', '.join(self.labels[:20])}."
            )

    def input_namer(self, batch: Any) -> Callable[[list[int]], str] | None:
        """Return what gives the text behind a row, or a position in it, as the model saw it."""
        sequences, tokenizer = padded_sequences(batch), self.tokenizer
        if sequences is None or tokenizer is None:
            return None
        on_host = cache(lambda: [to_host(part) for part in sequences])

        def name(position: list[int]) -> str:
            (ids, lengths), (row, *mark) = on_host(), position
            return tokenizer.decode(ids[row, : lengths[row]].tolist(), mark=next(iter(mark), None))

        return name


class ClassEvaluation(Evaluation):
    """Keeps the most confident mistakes. A subclass counts right and wrong answers."""

    def __init__(self, task: ClassTask, loss: MaskedLossBase, metrics: MetricSet) -> None:
        super().__init__(loss, metrics)
        self._task = task
        self._mistakes: list[tuple[str | int, str, str, float]] = []
        self._rows_seen = 0

    def add(self, batch: Any, terms: Any) -> None:
        super().add(batch, terms)
        self._rows_seen += len(terms.source[0])

    def _has_metrics(self) -> bool:
        return True

    def _keep_mistakes(
        self,
        batch: Any,
        confidence: Tensor,
        positions: Tensor,
        names: Callable[[int], tuple[str, str]],
    ) -> None:
        """Keep the most confident mistakes so far.

        Args:
            batch: ``None`` in training, where none are kept.
            confidence: On the host, for each counted element, and 0 for a right answer.
            positions: Where in the batch each of them is.
            names: Returns the label and the prediction of one of them.
        """
        if batch is None:
            return
        text_at = self._task.input_namer(batch)
        values, indices = confidence.topk(min(_NUM_MISTAKES, len(confidence)))
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            if not value > (self._mistakes[-1][3] if len(self._mistakes) == _NUM_MISTAKES else 0):
                break
            position = positions[index].tolist()
            name = text_at(position)[:_LONGEST_INPUT] if text_at else self._rows_seen + position[0]
            self._mistakes = _most_confident([*self._mistakes, (name, *names(index), value)])

    def _tables(
        self, hits: Tensor, predicted: Tensor, support: Tensor, gather: Gather
    ) -> Breakdown:
        columns = [hits / predicted, hits / support, f1_scores(hits, predicted, support)]
        shares = [column.nan_to_num(0).double().round(decimals=4).tolist() for column in columns]
        per_class = list(zip(self._task.labels, *shares, support.tolist(), strict=True))

        by_rank = gather(self._mistakes)
        mistakes = [  # ranks are dealt the rows in turn
            (name if isinstance(name, str) else f"row {name * len(by_rank) + rank}", *rest)
            for rank, found in enumerate(by_rank)
            for name, *rest in found
        ]
        rows = [(*row[:3], round(row[3], 4)) for row in _most_confident(mistakes)]
        return Breakdown(
            {keys.PER_CLASS: (_CLASS_COLUMNS, per_class), keys.MISTAKES: (_MISTAKE_COLUMNS, rows)}
        )


def f1_scores(hits: Tensor, predicted: Tensor, support: Tensor) -> Tensor:
    """Return each class's F1, which is NaN for one that neither occurs nor is predicted."""
    return 2 * hits / (predicted + support)


def _most_confident(mistakes: list[Any]) -> list[Any]:
    return sorted(mistakes, key=lambda mistake: -mistake[3])[:_NUM_MISTAKES]
