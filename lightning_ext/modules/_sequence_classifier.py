"""One label, or several, for a whole sequence."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from lightning_ext._core import InputError, align_mask, check_choice
from lightning_ext._lightning import attached_trainer
from lightning_ext.encoders import Encoder, Pool, Pooling, RNNEncoder
from lightning_ext.losses import (
    LossTerms,
    MaskedBCEWithLogitsLoss,
    MaskedCrossEntropyLoss,
    MaskedLossBase,
    first_outside,
)
from lightning_ext.modules._class_evaluation import MultilabelEvaluation
from lightning_ext.modules._classifier import Classifier
from lightning_ext.modules._evaluation import Evaluation
from lightning_ext.modules._inference import logits_by_row
from lightning_ext.modules._ngrams import NGramScores
from lightning_ext.modules._optimisation import table_group

_DEFAULT_SMOOTHING = 0.1


@dataclass(frozen=True)
class Prediction:
    """What a classifier makes of one text.

    Attributes:
        label: The likeliest class.
        probability: That class's.
        probabilities: Every class's, by name. With ``task="multilabel"`` each stands alone.
    """

    label: str
    probability: float
    probabilities: dict[str, float] = field(repr=False)


class SequenceClassifier(Classifier):
    """Embedding, encoder, pooling and a linear head. Batches are ``((inputs, lengths), targets)``.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`.
        pooling: By default the encoder's choice, which is ``"max"`` or ``"mean"``.
        task: ``"multiclass"`` takes a class index for each row, also for two classes.
            ``"multilabel"`` takes a 0 or 1 for each class, with NaN or a mask where it is unknown.
        ngrams: Average the logits with those of a linear model of tokens and token pairs. By
            default it is on for token ids with the default encoder, and off with any other.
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
        check_choice("pooling", pooling, (*get_args(Pooling), None))
        check_choice("task", task, ("multiclass", "multilabel"))
        self.task = task
        self._pooling = pooling
        self._held_apart: list[Tensor] | None = None  # a list while `training_loss` runs
        self._wants_ngrams = encoder is None if ngrams is None else ngrams
        choices = encoder, kwargs.get("loss"), kwargs.get("label_smoothing")
        if task == "multiclass" and choices == (None, None, None):
            kwargs["label_smoothing"] = _DEFAULT_SMOOTHING
        super().__init__(encoder, **kwargs)

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Return logits, ``[batch, num_classes]``. The arguments are `encode`'s."""
        features = self.encode(inputs, lengths)
        logits: Tensor = self._check_built()(self.dropout(self.pool(features, lengths)))
        if self.ngrams is None:
            return logits
        scores: Tensor = self.ngrams(inputs, lengths)
        if self._held_apart is None:
            return (logits + scores) / 2
        self._held_apart.append(scores)
        return logits

    def training_loss(self, batch: Any) -> LossTerms:
        """Score the network and the linear model apart: trained as one, each leans on the other."""
        held: list[Tensor] = []
        self._held_apart = held if self.training else None
        try:
            output, target, mask = self.forward_batch(batch)
        finally:
            self._held_apart = None
        parts = [output, *(scores for scores in held if scores.shape == output.shape)]
        terms = [self.loss.terms(logits, target, mask) for logits in parts]
        return LossTerms(torch.stack([part.total for part in terms]).mean(), terms[0].count)

    def classify(self, texts: Iterable[str], batch_size: int = 64) -> list[Prediction]:
        """Return a prediction for each text, in order."""
        if isinstance(texts, str):
            raise InputError("texts is one string, but must be a list of them: pass [text].")
        listed = list(texts)
        for index, text in enumerate(listed):
            if not isinstance(text, str):
                raise InputError(f"texts[{index}] is {text!r}, but must be a string.")
        rows = logits_by_row(self, self._tokenizer().encode(listed), batch_size)
        predictions = []
        for logits in rows:
            values = dict(zip(self.labels, self._probabilities(logits).tolist(), strict=True))
            label = self.labels[int(logits.argmax())]
            predictions.append(Prediction(label, values[label], values))
        return predictions

    def _targets(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        target, mask = super()._targets(batch)
        has_distributions = target.shape[1:] == (self._sizes.num_classes,)
        if not has_distributions or not isinstance(self.loss, MaskedCrossEntropyLoss):
            return target, mask
        keep = None if mask is None else align_mask(mask, target.shape[:1], to="the batch")
        if total := first_outside(target.sum(1), keep, -math.inf, 1.05):
            raise InputError(
                f"A row of targets adds up to {total:g}, but class probabilities add up to "
                "1. For several labels a row, pass task='multilabel'."
            )
        return target, mask

    def _default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        if self.task == "multiclass":
            return super()._default_loss(weight, smoothing)
        return MaskedBCEWithLogitsLoss(weight=weight, label_smoothing=smoothing)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.task == "multilabel" else logits.softmax(-1)

    def _build_head(self, width: int, num_classes: int) -> None:
        encoder = self.encoder
        default = encoder.default_pooling if isinstance(encoder, Encoder) else "max"
        both_ways = isinstance(encoder, RNNEncoder) and encoder.bidirectional
        self.pool = Pool(self._pooling or default, width, bidirectional=both_ways)
        super()._build_head(width, num_classes)
        tokens = self._sizes.vocab_size
        self.ngrams = NGramScores(tokens, num_classes) if self._wants_ngrams and tokens else None

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups = super()._parameter_groups()
        if self.ngrams is None or self._make_optimizer is not None:
            return groups
        tables = [self.ngrams.weight]
        if self.embedding is not None and self._word_vectors is None:
            tables += self.embedding.parameters()
        known = set(tables)
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in known]
        return [*groups, table_group(tables, self.learning_rate, attached_trainer(self))]

    def _new_evaluation(self) -> Evaluation:
        if self.task == "multiclass":
            return super()._new_evaluation()
        return MultilabelEvaluation(self._metrics, self.device, self.labels, self._name_input)
