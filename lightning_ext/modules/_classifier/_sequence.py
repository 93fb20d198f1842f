"""One label, or several, for a whole sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from lightning_ext._core import check_choice, overrides
from lightning_ext.encoders import Pooling
from lightning_ext.modules._classifier._base import READERS, Classifier
from lightning_ext.modules._classifier._pooled import PooledModel, Text
from lightning_ext.modules._tasks import Multiclass, Multilabel

_TASKS = {"multiclass": Multiclass, "multilabel": Multilabel}
_DEFAULT_SMOOTHING = 0.1  # chosen on validation folds


@dataclass(frozen=True)
class Prediction:
    """The prediction for one text, from `SequenceClassifier.classify`.

    Attributes:
        label: The most probable class.
        probability: Its probability.
        probabilities: Every class's probability, by name. With ``task="multilabel"`` they are
            independent, and need not add up to 1.
        labels: With ``task="multilabel"``, the labels above their thresholds. Otherwise
            ``[label]``.

    Example:
        >>> prediction = Prediction("spam", 0.6, {"ham": 0.4, "spam": 0.6}, ["spam"])
        >>> prediction.label if prediction.probability >= 0.9 else "unsure"
        'unsure'
    """

    label: str
    probability: float
    probabilities: dict[str, float] = field(repr=False)
    labels: list[str] = field(default_factory=list, compare=False)


class SequenceClassifier(PooledModel, Classifier):
    """Predicts one class, or several labels, for a text, a pair of texts or a feature sequence.

    It is an embedding, an encoder, pooling and a linear head. Batches are
    ``((inputs, lengths), targets)``. `classify` takes raw text.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`.
        pooling: ``"last"``, ``"first"``, ``"mean"``, ``"max"`` or ``"attention"``. By default, the
            encoder's choice.
        task: ``"multiclass"`` takes a class index for each example, also for two classes.
            ``"multilabel"`` takes a 0 or 1 for each label, with NaN or a mask where it is unknown.
        ngrams: Average the logits with those of a linear model of word and character n-grams. By
            default it is on for token ids with the default encoder, except for pairs of texts.
        **kwargs: Sizes, dropout, class weights, optimizer and the rest: see `Classifier`.

    Example:
        >>> import torch
        >>> model = SequenceClassifier(vocab_size=100, num_classes=3)
        >>> model(torch.tensor([[5, 8, 2], [7, 0, 0]]), torch.tensor([3, 1])).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        *,
        pooling: Pooling | None = None,
        task: Literal["multiclass", "multilabel"] = "multiclass",
        ngrams: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._choose_parts(encoder, pooling, ngrams)
        check_choice("task", task, _TASKS)
        self.task, self._task = task, _TASKS[task]()
        if task == "multiclass" and encoder is None:
            self._default_smoothing = _DEFAULT_SMOOTHING
        super().__init__(encoder, **kwargs)

    @property
    def thresholds(self) -> dict[str, float]:
        """With ``task="multilabel"``, the probability above which each label is predicted."""
        task = self._current_task()
        is_multilabel = isinstance(task, Multilabel)
        return dict(zip(task.labels, task.thresholds, strict=True)) if is_multilabel else {}

    def classify(self, texts: Iterable[Text], batch_size: int = 64) -> list[Prediction]:
        """Return a prediction for each text, or for each pair ``(first, second)``, in order."""
        task, predictions = self._current_task(), []
        for logits in self._outputs_for(texts, batch_size):
            probabilities = task.probabilities(logits).tolist()
            values = dict(zip(task.labels, probabilities, strict=True))
            label = task.labels[int(logits.argmax())]
            given = task.given(probabilities) if isinstance(task, Multilabel) else [label]
            predictions.append(Prediction(label, values[label], values, given))
        return predictions

    def _may_read_batches_otherwise(self) -> bool:
        return overrides(self, SequenceClassifier, *READERS)
