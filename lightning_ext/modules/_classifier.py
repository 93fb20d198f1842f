"""What the classifiers share: embedding, encoder and head, and how they come to be built."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lightning_ext._core import InputError, check_fraction, length_mask
from lightning_ext._lightning import attached_trainer, datamodule_of
from lightning_ext.encoders import CNNEncoder, PretrainedEncoder, move_lengths
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedLossBase
from lightning_ext.modules._class_evaluation import ClassEvaluation
from lightning_ext.modules._embedding import Standardise, TokenEmbedding
from lightning_ext.modules._evaluation import Evaluation, Metrics
from lightning_ext.modules._inputs import check_inputs, padded_sequences
from lightning_ext.modules._masked import MaskedLossModule
from lightning_ext.modules._optimisation import warm_up_and_decay
from lightning_ext.modules._sizes import Sizes
from lightning_ext.text import DataSpec, DescribesData, KeepsDataSpec, Tokenizer, read_word_vectors

_EMBEDDING_DIM = 128


class Classifier(MaskedLossModule, KeepsDataSpec):
    """Embedding, encoder and linear head, built as soon as the sizes are known.

    Args:
        encoder: An `Encoder`, or any module with its interface. By default, a `CNNEncoder`.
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
    """

    embedding: nn.Module | None
    head: nn.Linear | None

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
    ) -> None:
        if loss is not None and (class_weights is not None or label_smoothing):
            raise InputError("With a loss of your own, give class weights and smoothing to it.")
        super().__init__(
            loss or self._default_loss(class_weights, label_smoothing or 0.0),
            metrics=metrics,
            learning_rate=learning_rate,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            lr_scheduler_interval=lr_scheduler_interval,
        )
        check_fraction("token_dropout", token_dropout)
        check_fraction("dropout", dropout)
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

        self._spec = DataSpec(labels=None if labels is None else tuple(map(str, labels)))
        if isinstance(encoder, PretrainedEncoder):
            if word_vectors or embedding_dim or input_size:
                raise InputError(
                    "A pretrained encoder has its own embedding, so leave out word_vectors, "
                    "embedding_dim and input_size."
                )
            vocab_size = encoder._vocab_size
            if encoder._tokenizer_definition is not None:
                tokenizer = Tokenizer(encoder._tokenizer_definition, encoder.max_length)
                self._spec = replace(self._spec, tokenizer=tokenizer)
        self._sizes = self._given_sizes = Sizes(num_classes, vocab_size, input_size, embedding_dim)
        self._given_labels = self._spec.labels
        self._adopt(self._spec)

    @property
    def data_spec(self) -> DataSpec:
        """The tokenizer and label names, which a DataModule must encode with."""
        return self._spec

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names in the order of the logits: their numbers, if they have no others."""
        return self._spec.labels or tuple(map(str, range(self._sizes.num_classes or 0)))

    def configure_model(self) -> None:
        """Take what is not known yet from the DataModule, and build. It can be called again."""
        trainer = attached_trainer(self)
        data = trainer and datamodule_of(trainer)
        if trainer is None or not isinstance(data, DescribesData) or self._awaits_checkpoint():
            return
        if trainer.state.fn == "fit" or self.head is None:
            self._adopt(data.complete_spec(self._spec))

    def configure_optimizers(self) -> Any:
        self._check_built()
        configured = super().configure_optimizers()
        trainer = attached_trainer(self)
        if self._make_optimizer or self._make_scheduler or trainer is None:
            return configured
        schedule = {"scheduler": warm_up_and_decay(configured, trainer), "interval": "step"}
        return {"optimizer": configured, "lr_scheduler": schedule}

    def encode(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Return the encoder's features, ``[batch, time, width]``.

        Args:
            inputs: Token ids ``[batch, time]`` or features ``[batch, time, input_size]``, padded
                on the right with anything.
            lengths: ``[batch]``.
        """
        self._check_built()
        check_inputs(inputs, lengths, self._sizes)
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
        sequences = padded_sequences(batch)
        if sequences is None or sequences[0].ndim < 2:
            return None
        return length_mask(sequences[1], sequences[0])

    def get_extra_state(self) -> Tensor:
        """Keep the sizes, tokenizer and labels with the weights, as JSON in a tensor of bytes.

        So whatever carries weights builds the model too: ``ddp_spawn`` returns nothing else.
        """
        state = json.dumps({"sizes": asdict(self._sizes), "data": self._spec.to_dict()})
        return torch.frombuffer(bytearray(state.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        stored = json.loads(state.cpu().numpy().tobytes())
        sizes, spec = Sizes(**stored["sizes"]), DataSpec.from_dict(stored["data"])
        given = asdict(self._given_sizes) | {"labels": self._given_labels}
        for name, value in (asdict(sizes) | {"labels": spec.labels}).items():
            if value is not None and given[name] not in (None, value):
                raise InputError(
                    f"{name} is {given[name]}, but the weights were trained with {value}. To reuse "
                    "a part of them, load it into a new model: new.encoder.load_state_dict(...)."
                )
        self._spec = replace(spec, labels=spec.labels or self._given_labels)
        if sizes.complete and (self.head is None or sizes != self._sizes):
            self._sizes = sizes
            self._build()

    def _default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        return MaskedCrossEntropyLoss(weight, label_smoothing=smoothing)

    def _awaits_checkpoint(self) -> bool:
        """Say whether the encoder is a pretrained one's empty shell, which must not be trained."""
        return isinstance(self.encoder, PretrainedEncoder) and self._spec.tokenizer is None

    def _adopt(self, spec: DataSpec) -> None:
        """Take on a description of the data, and build if that was all that was missing."""
        self._sizes, previous, self._spec = self._sizes.settled_by(spec), self._spec, spec
        self._check_classes(self._sizes.num_classes)
        if self.head is None and self._sizes.complete and not self._awaits_checkpoint():
            if self._word_vectors is None:
                self._build()
            elif spec.tokenizer is not None:
                self._build_on_vectors(self._word_vectors, spec.tokenizer)
        if isinstance(self.embedding, Standardise) and spec.feature_mean != previous.feature_mean:
            self.embedding.set_statistics(spec.feature_mean or (), spec.feature_std or ())

    def _check_classes(self, num_classes: int | None) -> None:
        if num_classes is None or not isinstance(self.loss, MaskedCrossEntropyLoss):
            return
        if num_classes == 1:
            raise InputError(
                "num_classes is 1, so every answer would be right. For yes or no, use two classes, "
                "or one with task='multilabel'."
            )
        if self.loss.weight is not None and self.loss.weight.shape != (num_classes,):
            raise InputError(
                f"class_weights holds {self.loss.weight.numel()} weights, but there are "
                f"{num_classes} classes: {', '.join(self.labels[:20])}."
            )

    def _build_on_vectors(self, path: str | os.PathLike[str], tokenizer: Tokenizer) -> None:
        vectors = read_word_vectors(path, tokenizer)
        width = len(next(iter(vectors.values())))
        if self._sizes.embedding_dim not in (None, width):
            raise InputError(
                f"embedding_dim is {self._sizes.embedding_dim}, but the vectors in {path} have "
                f"{width} values. Leave embedding_dim out."
            )
        self._sizes = replace(self._sizes, embedding_dim=width)
        self._build()
        assert isinstance(self.embedding, TokenEmbedding)
        self.embedding.load_vectors(vectors)

    def _build(self) -> None:
        sizes = self._sizes
        assert sizes.num_classes is not None
        width = sizes.input_size or sizes.embedding_dim or _EMBEDDING_DIM
        if sizes.input_size:
            self.embedding = Standardise(width)
        elif sizes.vocab_size and not isinstance(self.encoder, PretrainedEncoder):
            self._sizes = replace(sizes, embedding_dim=width)
            self.embedding = TokenEmbedding(sizes.vocab_size, width, self._token_dropout)
            self.embedding.requires_grad_(not self._freeze_embedding)
        self.encoder.build(width)
        self._build_head(self.encoder.output_size, sizes.num_classes)
        self.to(self.device).train(self.training)

    def _build_head(self, width: int, num_classes: int) -> None:
        self.head = nn.Linear(width, num_classes)

    def _tokenizer(self) -> Tokenizer:
        if self._spec.tokenizer is None:
            raise InputError(
                f"This {type(self).__name__} has no tokenizer, because it was not trained with a "
                "DataModule of text. Call it with inputs and lengths instead."
            )
        return self._spec.tokenizer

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

    def _before_move(self, batch: Any, device: torch.device) -> Any:
        sequences = padded_sequences(batch)
        if sequences is None or not self._has_standard_batches():
            return batch
        if type(self).forward.__module__.startswith("lightning_ext."):  # or it may take others
            self._check_built()
            check_inputs(*sequences, self._sizes)
        inputs, lengths = sequences
        _, *rest = super()._before_move(batch, device)
        return ((inputs, move_lengths(lengths, device)), *rest)

    def _new_evaluation(self) -> Evaluation:
        return ClassEvaluation(self._metrics, self.device, self.labels, self._name_input)

    def _name_input(self, batch: Any, position: list[int]) -> str | None:
        """Return the text behind a row, or behind a position in a row, as the model saw it."""
        sequences, tokenizer = padded_sequences(batch), self._spec.tokenizer
        if sequences is None or tokenizer is None:
            return None
        ids = sequences[0][position[0], : int(sequences[1][position[0]])].tolist()
        return tokenizer.decode(ids, mark=position[1] if len(position) > 1 else None)

    def _check_targets(self, target: Tensor, mask: Tensor | None) -> None:
        if isinstance(self.loss, MaskedCrossEntropyLoss):
            self.loss.check(target, mask, num_classes=self._sizes.num_classes)
        else:
            self.loss.check(target, mask)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        if not isinstance(self.encoder, PretrainedEncoder):
            return super()._parameter_groups()
        pretrained = list(self.encoder.parameters())
        known = set(pretrained)
        new = [parameter for parameter in self.parameters() if parameter not in known]
        return [{"params": new}, {"params": pretrained, "lr": self.encoder.learning_rate}]
