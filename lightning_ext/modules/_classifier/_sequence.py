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
_DEFAULT_SMOOTHING = 0.1


@dataclass(frozen=True)
class Prediction:
    """What a classifier makes of one text.

    Attributes:
        label: The likeliest class.
        probability: That class's.
        probabilities: Every class's, by name. With ``task="multilabel"`` each stands alone.
        labels: With ``task="multilabel"``, those over their thresholds. Otherwise ``[label]``.
    """

    label: str
    probability: float
    probabilities: dict[str, float] = field(repr=False)
    labels: list[str] = field(default_factory=list, compare=False)


class SequenceClassifier(PooledModel, Classifier):
    """Embedding, encoder, pooling and a linear head. Batches are ``((inputs, lengths), targets)``.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`.
        pooling: By default the encoder's choice, which is ``"max"`` or ``"mean"``.
        task: ``"multiclass"`` takes a class index for each row, also for two classes.
            ``"multilabel"`` takes a 0 or 1 for each class, with NaN or a mask where it is unknown.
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
        """With ``task="multilabel"``, the probability above which each label is given."""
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
