"""What the models with one answer for a sequence share: pooling, pairs and the linear model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_ext._compat.lightning import attached_trainer
from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.errors import InputError, check_choice
from lightning_ext.encoders import (
    Encoder,
    Lengths,
    NGramScores,
    PairComparison,
    Pooler,
    Pooling,
    PretrainedEncoder,
    RNNEncoder,
    TfIdfScores,
    TokenEmbedding,
    as_lengths,
)
from lightning_ext.losses import LossTerms
from lightning_ext.modules._objective import scored
from lightning_ext.modules._optimizers import table_group
from lightning_ext.modules.sequence._inference import logits_by_row
from lightning_ext.modules.sequence._model import SequenceModel, check_inputs
from lightning_ext.text import DescribesData, TaskName

Text = str | tuple[str, str]

_SAMPLED_TOKENS = 1_000_000  # from which the linear model's features are chosen
# For the default network on text. In cross-validation on TREC, Banking77 and customer reviews, this
# was as accurate as twice the width at half the rate.
_WIDTH, _LEARNING_RATE = 64, 2e-3
# With little text and few classes, the network is the weaker model. The size is tokens times
# classes. Both were chosen on folds of those sets and of GoEmotions, whole and in part.
_SIZE_TO_BE_EQUAL, _LEAST_SHARE = 600_000, 0.25


class PooledModel(SequenceModel):
    """A network that pools its features, and beside it a linear model of n-grams."""

    ngrams: NGramScores | TfIdfScores | None
    pairs: PairComparison | None

    def _choose_parts(self, encoder: object, pooling: Pooling | None, ngrams: bool | None) -> None:
        """Take these arguments, before the base's constructor builds the layers."""
        check_choice("pooling", pooling, (*get_args(Pooling), None))
        self._pooling = pooling
        self._member: Literal["network", "ngrams"] | None = None  # None for their average
        self._member_ran = False
        self._wants_ngrams = encoder is None if ngrams is None else ngrams
        self._wants_ngrams_for_pairs = bool(ngrams)  # on SICK they make the network worse

    def forward(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """Return logits, ``[batch, num_classes]``. The arguments are `encode`'s."""
        lengths, members = as_lengths(lengths), []
        if self._member != "ngrams":
            pooled = self._pooled(inputs, lengths)
            members.append(self._check_built()(self.dropout(pooled)))
        if self._member != "network" and self.ngrams is not None:
            members.append(self.ngrams(inputs, lengths))
        if self._member is not None:
            self._member_ran = True
        return members[0] if len(members) == 1 else self._average(*members)

    def _average(self, network: Tensor, linear: Tensor) -> Tensor:
        share = self._blueprint.network_share or 0.5
        return share * network + (1 - share) * linear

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
            output = self._average(output, linear.source[0])
        return scored(LossTerms(total, network.count), output, target, mask)

    def _score_member(self, member: Literal["network", "ngrams"], batch: Any) -> Any:
        self._member, self._member_ran = member, False
        try:
            return self._score_outputs(*self.forward_batch(batch))
        finally:
            self._member = None

    def _embed(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        vectors = super()._embed(inputs, lengths)
        return vectors if self.pairs is None else self.pairs.mark(vectors, inputs, lengths)

    def _pooled(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Return one vector for each row. Of a frozen encoder that is all that need be kept."""
        if isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.shape[1] == 0:
            inputs = F.pad(inputs, (0, 1))
        is_fixed = self._cache.serves(self) and self.pool.kind != "attention"
        if is_fixed and not overrides(self, PooledModel, "encode"):
            check_inputs(inputs, lengths, self._blueprint.sizes)
            return self._cache.run(self._pool_pretrained, self.encoder, inputs, lengths)
        features = self.encode(inputs, lengths)
        if self.pairs is None:
            return self.pool(features, lengths)  # type: ignore[no-any-return]
        return self.pairs(features, inputs, lengths, self.pool)  # type: ignore[no-any-return]

    def _pool_pretrained(self, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.pool(self._pretrained_features(ids, lengths), lengths)  # type: ignore[no-any-return]

    def _outputs_for(self, texts: Iterable[Text], batch_size: int) -> list[Tensor]:
        """Return ``forward``'s output for each text or pair, on the CPU."""
        if isinstance(texts, str):
            raise InputError("texts is one string, but must be a list of them: pass [text].")
        listed = list(texts)
        for index, text in enumerate(listed):
            if not isinstance(text, str | tuple | list):
                raise InputError(f"texts[{index}] is {text!r}, but must be a string.")
        return logits_by_row(self, self._tokenizer().encode(listed), batch_size)

    def _data_task(self) -> TaskName | None:
        return self._task.name

    def _takes_revision_2(self) -> bool:
        is_own = not isinstance(self.encoder, PretrainedEncoder)
        return self._has_default_encoder or (self._wants_ngrams and is_own)

    def _is_default(self) -> bool:
        """Say whether this is the default text model, or may become it when it is built."""
        return self._has_default_encoder and self._blueprint.sizes.revision != 1

    def _default_width(self) -> int:
        return _WIDTH if self._is_default() else super()._default_width()

    def _build_head(self, width: int, num_classes: int) -> None:
        encoder, sizes = self.encoder, self._blueprint.sizes
        default = encoder.default_pooling if isinstance(encoder, Encoder) else "max"
        both_ways = isinstance(encoder, RNNEncoder) and encoder.bidirectional
        self.pool = Pooler(self._pooling or default, width, bidirectional=both_ways)
        self.pairs = self.ngrams = None
        if self._separator is not None and isinstance(self.embedding, TokenEmbedding):
            self.pairs = PairComparison(self._separator, self.embedding.embedding_dim, width)
        super()._build_head(width, num_classes)
        wanted = self._wants_ngrams if self.pairs is None else self._wants_ngrams_for_pairs
        if not wanted or not sizes.vocab_size:
            return
        if sizes.revision == 1:
            self.ngrams = NGramScores(sizes.vocab_size, num_classes)
        else:
            features, softmax = sizes.num_features or 1, self._task.name == "multiclass"
            self.ngrams = TfIdfScores(
                sizes.vocab_size, features, num_classes, self._separator, softmax
            )

    def _study(self, data: DescribesData) -> None:
        super()._study(data)
        sizes = self._blueprint.sizes
        if not isinstance(self.ngrams, TfIdfScores) or sizes.num_features is not None:
            return
        rows = data._training_rows(_SAMPLED_TOKENS)
        if batches := [(*inputs, self._task.as_columns(target)) for *inputs, target in rows]:
            like = self.ngrams.weight
            fitted = self.ngrams.fitted(self._tokenizer().spellings(), batches)
            self.ngrams = fitted.to(like).requires_grad_(like.requires_grad).train(self.training)
            sizes = replace(sizes, num_features=len(fitted.weight))
            share = self._network_share(sum(int(lengths.sum()) for _, lengths, _ in batches))
            self._blueprint = replace(self._blueprint, sizes=sizes, network_share=share)

    def _network_share(self, tokens: int) -> float | None:
        from_scratch = self._has_default_encoder and self._word_vectors is None
        if not from_scratch or self._task.name != "multiclass" or self.pairs is not None:
            return None
        size = tokens * len(self._task.labels)
        return min(max(size / (size + _SIZE_TO_BE_EQUAL), _LEAST_SHARE), 0.5)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups = super()._parameter_groups()
        is_tuned = self.ngrams is not None or self._is_default()
        if not is_tuned or self._make_optimizer is not None:
            return groups
        tables = [] if self.ngrams is None else list(self.ngrams.parameters())
        if self.embedding is not None and self._word_vectors is None:
            tables += self.embedding.parameters()
        known = set(tables)
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in known]
        if self.learning_rate is None and self._is_default():
            groups[0]["lr"] = _LEARNING_RATE
        group = table_group(tables, self.learning_rate, attached_trainer(self))
        if self._blueprint.sizes.revision == 2:
            members = 1 if self.ngrams is None else 2  # the loss is the mean of theirs
            group["eps"] *= self._task.steepness / members
        return [*groups, group]
