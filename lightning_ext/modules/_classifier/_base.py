"""What the classifiers share: embedding, encoder and head, and how they come to be built."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lightning_ext._core import InputError, check_fraction, derived, length_mask, overrides
from lightning_ext._lightning import attached_trainer, datamodule_of
from lightning_ext.encoders import (
    CNNEncoder,
    Lengths,
    PretrainedEncoder,
    Standardise,
    TokenEmbedding,
    as_lengths,
    build_encoder,
    built_width,
)
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._batches import padded_sequences
from lightning_ext.modules._classifier._blueprint import Blueprint, Sizes, settle
from lightning_ext.modules._classifier._inputs import check_inputs
from lightning_ext.modules._metrics import Metrics
from lightning_ext.modules._module import MaskedLossModule
from lightning_ext.modules._schedulers import warm_up_and_decay
from lightning_ext.modules._tasks import ClassTask, Multiclass
from lightning_ext.text import DataSpec, DescribesData, KeepsDataSpec, Tokenizer, read_word_vectors

READERS = (
    "forward",
    "encode",
    "forward_batch",
    "objective_terms",
    "training_loss",
    "training_step",
)
"""The methods whose overrides may give a batch's values another meaning."""

_EMBEDDING_DIM = 128


class Classifier(MaskedLossModule, KeepsDataSpec):
    """Embedding, encoder and linear head, built as soon as the sizes are known.

    It is the base of `SequenceClassifier` and `TokenClassifier`. A subclass of your own writes
    ``forward(inputs, lengths)``, from `encode` and ``head``, and gives logits ``[batch, classes]``.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`. One
            that has been trained keeps its weights, and shares them with its other model.
        num_classes: By default, from the DataModule.
        vocab_size: For token ids. By default, from the DataModule.
        input_size: For float features, their width. By default, from the DataModule.
        labels: The class names in order. By default, from the DataModule.
        embedding_dim: By default 128, or the width of the word vectors.
        word_vectors: A GloVe, word2vec or fastText text file to start the embedding from.
        freeze_embedding: Leave the embedding as it starts.
        token_dropout: The share of tokens to blank in training.
        dropout: Dropout before the head.
        class_weights: A weight for each class, in the order of ``labels``.
        label_smoothing: The share of each target to spread over all classes. By default 0.1 for
            a multi-class `SequenceClassifier` with the default encoder, and otherwise 0.
        loss: A masked loss in place of the one that the last two arguments describe.
        metrics: torchmetrics to log beside accuracy and macro F1.
        learning_rate: By default the optimizer's own: for AdamW with the default schedule, 0.001.
        optimizer: Makes another optimizer from the parameters. It turns the default schedule off.
        lr_scheduler: Makes a scheduler from the optimizer.
        lr_scheduler_interval: When that is stepped.
        train_metrics: Also log accuracy, macro F1 and ``metrics`` over each training epoch.
        decay_biases_and_norms: Whether weight decay acts on these too.
    """

    embedding: nn.Module | None
    head: nn.Linear | None
    _task: ClassTask = Multiclass()
    _takes_sequences = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        *,
        num_classes: int | None = None,
        vocab_size: int | None = None,
        input_size: int | None = None,
        labels: Sequence[str] | None = None,
        embedding_dim: int | None = None,
        word_vectors: str | os.PathLike[str] | None = None,
        freeze_embedding: bool = False,
        token_dropout: float = 0.05,
        dropout: float = 0.4,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float | None = None,
        loss: MaskedLossBase | None = None,
        metrics: Metrics | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
        train_metrics: bool = False,
        decay_biases_and_norms: bool = True,
    ) -> None:
        if isinstance(loss, Mapping):
            raise InputError("A classifier has one loss. For several, subclass MaskedLossModule.")
        if loss is not None and (class_weights is not None or label_smoothing):
            raise InputError("With a loss of your own, give class weights and smoothing to it.")
        super().__init__(
            loss or self._task.default_loss(class_weights, label_smoothing or 0.0),
            metrics=metrics,
            learning_rate=learning_rate,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            lr_scheduler_interval=lr_scheduler_interval,
            train_metrics=train_metrics,
            decay_biases_and_norms=decay_biases_and_norms,
        )
        check_fraction("token_dropout", token_dropout)
        check_fraction("dropout", dropout)
        self._has_default_encoder = encoder is None
        encoder = CNNEncoder() if encoder is None else encoder
        if not isinstance(encoder, nn.Module) or not hasattr(encoder, "build"):
            raise InputError(
                f"encoder is {encoder!r}, but must be an nn.Module with build(input_size), "
                "output_size and forward(x, lengths), such as RNNEncoder()."
            )
        if labels is not None and len(set(labels)) < len(labels):
            raise InputError(f"labels is {list(labels)}, but must name each class once.")
        for name in ("embedding", "encoder", "pool", "dropout", "head"):
            self.register_module(name, None)  # so that they are listed in the order that they run
        self.encoder: Any = encoder
        self.dropout = nn.Dropout(dropout)
        self._word_vectors = word_vectors
        self._freeze_embedding = freeze_embedding
        self._token_dropout = token_dropout

        tokenizer = None
        if isinstance(encoder, PretrainedEncoder):
            if word_vectors or embedding_dim or input_size:
                raise InputError(
                    "A pretrained encoder has its own embedding, so leave out word_vectors, "
                    "embedding_dim and input_size."
                )
            vocab_size = encoder._vocab_size
            if encoder._tokenizer_definition is not None:
                tokenizer = Tokenizer(encoder._tokenizer_definition, encoder.max_length)
        self._given = self._blueprint = Blueprint(
            Sizes(num_classes, vocab_size, input_size, embedding_dim),
            DataSpec(None if labels is None else tuple(map(str, labels)), tokenizer),
        )
        self._adopt(settle(self._given))

    @property
    def data_spec(self) -> DataSpec:
        """The tokenizer and label names, which a DataModule must encode with."""
        return replace(self._blueprint.spec, task=self._task.name)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names in the order of the logits: their numbers, if they have no others."""
        return self._task.labels

    def configure_model(self) -> None:
        """Take what is not known yet from the DataModule, and build. It can be called again."""
        self._after_configure_model()

    def configure_optimizers(self) -> Any:
        self._check_built()
        configured = super().configure_optimizers()
        trainer = attached_trainer(self)
        if self._make_optimizer or self._make_scheduler or trainer is None:
            return configured
        schedule = {"scheduler": warm_up_and_decay(configured, trainer), "interval": "step"}
        return {"optimizer": configured, "lr_scheduler": schedule}

    def encode(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """Return the encoder's features, ``[batch, time, width]``.

        Args:
            inputs: Token ids ``[batch, time]`` or features ``[batch, time, input_size]``, padded
                on the right with anything.
            lengths: ``[batch]``, as a tensor or a list.
        """
        self._check_built()
        lengths = as_lengths(lengths)
        check_inputs(inputs, lengths, self._blueprint.sizes)
        if inputs.shape[1] == 0:
            inputs = F.pad(inputs, (0, 0) * (inputs.ndim - 2) + (0, 1))
        x = inputs if self.embedding is None else self.embedding(inputs, lengths)
        features: Tensor = self.encoder(x, lengths)
        if features.shape != (expected := (*inputs.shape[:2], self.encoder.output_size)):
            raise InputError(
                f"The encoder returned shape {tuple(features.shape)}, but must return "
                f"[batch, time, output_size], which is {expected}."
            )
        return features

    def padding_mask(self, batch: Any) -> Tensor | None:
        if isinstance(batch, Mapping):
            return super().padding_mask(batch)
        sequences = padded_sequences(batch)
        if sequences is None or sequences[0].ndim < 2:
            return None
        return derived(length_mask, sequences[1], sequences[0])

    def get_extra_state(self) -> Tensor:
        """Keep the sizes, tokenizer and labels with the weights, as JSON in a tensor of bytes.

        So whatever carries weights builds the model too: ``ddp_spawn`` returns nothing else.
        """
        return torch.frombuffer(bytearray(self._blueprint.to_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._adopt_trained(state.cpu().numpy().tobytes())

    def _current_task(self) -> Any:
        return replace(self._task, labels=tuple(self.labels))  # which a subclass may rename

    def _run_state(self) -> dict[str, Any]:
        own = overrides(self, Classifier, "get_extra_state", "set_extra_state")
        return super()._run_state() | ({"blueprint": self._blueprint.to_json()} if own else {})

    def _restore_run_state(self, section: dict[str, Any]) -> None:
        super()._restore_run_state(section)
        if "blueprint" in section:
            self._adopt_trained(section["blueprint"])

    def _after_configure_model(self) -> None:
        trainer = attached_trainer(self)
        data = trainer and datamodule_of(trainer)
        if trainer is None or not isinstance(data, DescribesData) or self._awaits_checkpoint():
            return
        if trainer.state.fn == "fit" or self.head is None:
            self._adopt(settle(self._given, self._blueprint, data.complete_spec(self.data_spec)))

    def _adopt_trained(self, stored: str | bytes) -> None:
        blueprint = settle(self._given, Blueprint.from_json(stored))
        if isinstance(self.encoder, PretrainedEncoder) and (tokenizer := blueprint.spec.tokenizer):
            # So that it can serve another model, as a downloaded one does.
            self.encoder._tokenizer_definition = tokenizer.definition
            self.encoder.max_length = tokenizer.max_length
        self._adopt(blueprint, weights_follow=True)

    def _adopt(self, blueprint: Blueprint, *, weights_follow: bool = False) -> None:
        """Take on what has been settled, and build if the layers are missing or do not fit it."""
        before, self._blueprint, spec = self._blueprint, blueprint, blueprint.spec
        self._task = replace(self._task, labels=blueprint.labels, tokenizer=spec.tokenizer)
        self._task.check_classes(self.loss)
        path = None if weights_follow else self._word_vectors
        waiting = self._awaits_checkpoint() or (path is not None and spec.tokenizer is None)
        outdated = self.head is None or blueprint.sizes != before.sizes
        if outdated and blueprint.sizes.complete and not waiting:
            self._build(path)
        is_new = spec.feature_mean != before.spec.feature_mean and not weights_follow
        if is_new and isinstance(self.embedding, Standardise):
            self.embedding.set_statistics(spec.feature_mean or (), spec.feature_std or ())

    def _build(self, word_vectors: str | os.PathLike[str] | None) -> None:
        sizes, vectors = self._blueprint.sizes, None
        if sizes.revision is None:
            spelt = self._has_default_encoder and self.data_spec.tokenizer is not None
            sizes = replace(sizes, revision=2 if spelt else 1)
            self._blueprint = replace(self._blueprint, sizes=sizes)
        assert sizes.num_classes is not None
        width = (
            sizes.input_size or sizes.embedding_dim or built_width(self.encoder) or _EMBEDDING_DIM
        )
        if word_vectors is not None:
            vectors = read_word_vectors(word_vectors, self._tokenizer())
            width = len(next(iter(vectors.values())))
            if sizes.embedding_dim not in (None, width):
                raise InputError(
                    f"embedding_dim is {sizes.embedding_dim}, but the vectors in {word_vectors} "
                    f"have {width} values. Leave embedding_dim out."
                )
        if sizes.input_size:
            self.embedding = Standardise(width)
        elif sizes.vocab_size and not isinstance(self.encoder, PretrainedEncoder):
            self._blueprint = replace(self._blueprint, sizes=replace(sizes, embedding_dim=width))
            self.embedding = self._make_embedding(sizes.vocab_size, width)
            self.embedding.requires_grad_(not self._freeze_embedding)
            if vectors is not None:
                self.embedding.load_vectors(vectors)
        self._build_encoder(width)
        self._build_head(self.encoder.output_size, sizes.num_classes)
        self.to(self.device).train(self.training)

    def _make_embedding(self, vocab_size: int, width: int) -> TokenEmbedding:
        return TokenEmbedding(vocab_size, width, self._token_dropout)

    def _build_encoder(self, width: int) -> None:
        self.encoder = build_encoder(self.encoder, width, keep=self.head is None)

    def _build_head(self, width: int, num_classes: int) -> None:
        self.head = nn.Linear(width, num_classes)

    def _awaits_checkpoint(self) -> bool:
        """Say whether the encoder is a pretrained one's empty shell, which must not be trained."""
        return isinstance(self.encoder, PretrainedEncoder) and self.data_spec.tokenizer is None

    def _tokenizer(self) -> Tokenizer:
        if self.data_spec.tokenizer is None:
            raise InputError(
                f"This {type(self).__name__} has no tokenizer, because it was not trained with a "
                "DataModule of text. Call it with inputs and lengths instead."
            )
        return self.data_spec.tokenizer

    def _check_built(self) -> nn.Linear:
        if self._awaits_checkpoint():
            raise InputError(
                "The encoder has no pretrained weights, because its argument architecture is set. "
                "Leave that out, or restore the checkpoint that it came from."
            )
        if self.head is None:
            raise InputError(
                f"{type(self).__name__} has no layers yet. Give it num_classes and either "
                "vocab_size or input_size, or fit it with a DataModule such as "
                "TextClassificationData (which word_vectors needs), or restore a checkpoint."
            )
        return self.head

    def _may_read_batches_otherwise(self) -> bool:
        return True  # its forward is the subclass's

    def _parameter_groups(self) -> list[dict[str, Any]]:
        if not isinstance(self.encoder, PretrainedEncoder):
            return super()._parameter_groups()
        pretrained = list(self.encoder.parameters())
        known = set(pretrained)
        new = [parameter for parameter in self.parameters() if parameter not in known]
        return [{"params": new}, {"params": pretrained, "lr": self.encoder.learning_rate}]
