"""One label, or several, for a whole sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ext._core import InputError, check_choice, overrides
from lightning_ext._lightning import attached_trainer
from lightning_ext.encoders import (
    Encoder,
    Lengths,
    NGramScores,
    Pooler,
    Pooling,
    RNNEncoder,
    as_lengths,
)
from lightning_ext.losses import LossTerms
from lightning_ext.modules._classifier._base import READERS, Classifier
from lightning_ext.modules._classifier._inference import logits_by_row
from lightning_ext.modules._optimizers import table_group
from lightning_ext.modules._step_result import scored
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
        check_choice("task", task, _TASKS)
        self.task, self._task = task, _TASKS[task]()
        self._pooling = pooling
        self._member: Literal["network", "ngrams"] | None = None  # None for their average
        self._member_ran = False
        self._wants_ngrams = encoder is None if ngrams is None else ngrams
        choices = encoder, kwargs.get("loss"), kwargs.get("label_smoothing")
        if task == "multiclass" and choices == (None, None, None):
            kwargs["label_smoothing"] = _DEFAULT_SMOOTHING
        super().__init__(encoder, **kwargs)

    def forward(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """Return logits, ``[batch, num_classes]``. The arguments are `encode`'s."""
        lengths, members = as_lengths(lengths), []
        if self._member != "ngrams":
            features = self.encode(inputs, lengths)
            members.append(self._check_built()(self.dropout(self.pool(features, lengths))))
        if self._member != "network" and self.ngrams is not None:
            members.append(self.ngrams(inputs, lengths))
        if self._member is not None:
            self._member_ran = True
        logits: Tensor = members[0] if len(members) == 1 else (members[0] + members[1]) / 2
        return logits

    def training_loss(self, batch: Any) -> Any:
        """Train the network and the linear model apart: trained as one, each leans on the other.

        So ``forward`` runs once for each, and whatever an override does to its logits, it does to
        those of both. The loss is the mean of the two.
        """
        self._check_built()
        if self.ngrams is None or not self.training:
            return super().training_loss(batch)
        # An override may change the batch that it gets.
        changes = self._may_read_batches_otherwise()
        again = apply_to_collection(batch, Tensor, torch.clone) if changes else batch
        network = self._score_member("network", batch)
        if not self._member_ran:  # an override that does not call this class's forward
            return network
        linear = self._score_member("ngrams", again)
        output, target, mask = network.source
        total = torch.stack([network.total, linear.total]).mean()
        if self._bookkeeping.train_metrics:
            output = (output + linear.source[0]) / 2
        return scored(LossTerms(total, network.count), output, target, mask)

    def _score_member(self, member: Literal["network", "ngrams"], batch: Any) -> Any:
        self._member, self._member_ran = member, False
        try:
            return self._score_outputs(*self.forward_batch(batch))
        finally:
            self._member = None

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
            values = dict(zip(self.labels, self._task.probabilities(logits).tolist(), strict=True))
            label = self.labels[int(logits.argmax())]
            predictions.append(Prediction(label, values[label], values))
        return predictions

    def _may_read_batches_otherwise(self) -> bool:
        return overrides(self, SequenceClassifier, *READERS)

    def _build_head(self, width: int, num_classes: int) -> None:
        encoder = self.encoder
        default = encoder.default_pooling if isinstance(encoder, Encoder) else "max"
        both_ways = isinstance(encoder, RNNEncoder) and encoder.bidirectional
        self.pool = Pooler(self._pooling or default, width, bidirectional=both_ways)
        super()._build_head(width, num_classes)
        tokens = self._blueprint.sizes.vocab_size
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
