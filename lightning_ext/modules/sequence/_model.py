"""What the sequence models share: embedding, encoder and head, and how they come to be built."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext._compat.lightning import attached_trainer, datamodule_of
from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.devices import derived, host_copies
from lightning_ext._utils.errors import InputError, check_fraction
from lightning_ext._utils.masks import length_mask
from lightning_ext.encoders import (
    CNNEncoder,
    Lengths,
    PretrainedEncoder,
    Standardise,
    TokenEmbedding,
    as_lengths,
    build_encoder,
    built_width,
    check_lengths,
    in_second,
)
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._batches import padded_sequences
from lightning_ext.modules._module import MaskedLossModule
from lightning_ext.modules._optimizers import warm_up_and_decay
from lightning_ext.modules.sequence._architecture import Blueprint, Sizes, settle
from lightning_ext.modules.sequence._inference import RowCache
from lightning_ext.modules.tasks._base import NamedTask
from lightning_ext.text import (
    DataSpec,
    DescribesData,
    KeepsDataSpec,
    TaskName,
    Tokenizer,
    read_word_vectors,
)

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
_RATE_ON_FROZEN = 0.01  # at which ten epochs matched logistic regression on MiniLM's features


class SequenceModel(MaskedLossModule, KeepsDataSpec):
    """Embedding, encoder and linear head, built as soon as the sizes are known.

    It is the base of `Classifier`, which describes the arguments, and of `SequenceRegressor`.
    ``num_outputs`` and ``outputs`` are what the caller has said of the targets.
    """

    embedding: nn.Module | None
    head: nn.Linear | None
    _task: NamedTask
    _takes_sequences = True
    _format_version = 2
    _size_argument = "num_classes"

    def __init__(
        self,
        encoder: nn.Module | None,
        loss: MaskedLossBase,
        num_outputs: int | None,
        outputs: DataSpec,
        *,
        vocab_size: int | None = None,
        input_size: int | None = None,
        embedding_dim: int | None = None,
        word_vectors: str | os.PathLike[str] | None = None,
        freeze_embedding: bool = False,
        token_dropout: float = 0.05,
        dropout: float = 0.4,
        **kwargs: Any,
    ) -> None:
        if isinstance(loss, Mapping):
            raise InputError(
                f"A {type(self).__name__} has one loss. For several, subclass MaskedLossModule."
            )
        super().__init__(loss, **kwargs)
        check_fraction("token_dropout", token_dropout)
        check_fraction("dropout", dropout)
        self._has_default_encoder = encoder is None
        encoder = CNNEncoder() if encoder is None else encoder
        if not isinstance(encoder, nn.Module) or not hasattr(encoder, "build"):
            raise InputError(
                f"encoder is {encoder!r}, but must be an nn.Module with build(input_size), "
                "output_size and forward(x, lengths), such as RNNEncoder()."
            )
        if (names := outputs.labels) is not None and len(set(names)) < len(names):
            raise InputError(f"The labels are {list(names)}, but must name each class once.")
        for name in ("embedding", "encoder", "pool", "dropout", "head"):
            self.register_module(name, None)  # so that they are listed in the order that they run
        self.encoder: Any = encoder
        self.dropout = nn.Dropout(dropout)
        self._word_vectors = word_vectors
        self._freeze_embedding = freeze_embedding
        self._token_dropout = token_dropout
        self._cache = RowCache()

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
                tokenizer = tokenizer.for_words() if self._task.name == "tagging" else tokenizer
        self._given = self._blueprint = Blueprint(
            Sizes(num_outputs, vocab_size, input_size, embedding_dim),
            replace(outputs, tokenizer=tokenizer),
        )
        self._adopt(settle(self._given))

    @property
    def data_spec(self) -> DataSpec:
        """The tokenizer and label names, which a DataModule must encode with."""
        return replace(self._blueprint.spec, task=self._data_task())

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
        features = self._features(inputs, lengths)
        if features.shape != (expected := (*inputs.shape[:2], self.encoder.output_size)):
            raise InputError(
                f"The encoder returned shape {tuple(features.shape)}, but must return "
                f"[batch, time, output_size], which is {expected}."
            )
        return features

    def _features(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        if self.embedding is not None:
            return self.encoder(self._embed(inputs, lengths), lengths)  # type: ignore[no-any-return]
        if self._cache.serves(self):
            return self._cache.run(self._pretrained_features, self.encoder, inputs, lengths)
        return self._pretrained_features(inputs, lengths)

    def _pretrained_features(self, ids: Tensor, lengths: Tensor) -> Tensor:
        segments = () if self._separator is None else (in_second(ids, self._separator),)
        return self.encoder(ids, lengths, *segments)  # type: ignore[no-any-return]

    def _embed(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        return self.embedding(inputs, lengths)  # type: ignore[misc, no-any-return]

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
        stored = self._stored_blueprint().to_json()
        return torch.frombuffer(bytearray(stored.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._adopt_trained(state.cpu().numpy().tobytes())

    def _data_task(self) -> TaskName | None:
        return self._task.name

    def _stored_blueprint(self) -> Blueprint:
        return self._blueprint

    def _before_save(self, checkpoint: dict[str, Any]) -> None:
        super()._before_save(checkpoint)
        weights = checkpoint.get("state_dict", {})
        if "_extra_state" in weights and not self._has_own_extra_state():
            # A callback that averages weights has put in its copy's, which was never calibrated.
            weights["_extra_state"] = self.get_extra_state()

    def _has_own_extra_state(self) -> bool:
        return overrides(self, SequenceModel, "get_extra_state", "set_extra_state")

    def _run_state(self) -> dict[str, Any]:
        if not self._has_own_extra_state():
            return super()._run_state()
        return super()._run_state() | {"blueprint": self._stored_blueprint().to_json()}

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
        if trainer.state.fn == "fit" and self.head is not None:
            with torch.device("cpu"):  # Lightning has made the accelerator the default device
                self._study(data)

    def _on_detach(self) -> None:
        self._cache.clear()

    def _study(self, data: DescribesData) -> None:
        """Take from the training rows what is counted and not trained. It may be called again."""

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
        self._task.check_outputs(self.loss)
        path = None if weights_follow else self._word_vectors
        self._separator = None if spec.tokenizer is None else spec.tokenizer.separator
        waiting = self._awaits_checkpoint() or (path is not None and spec.tokenizer is None)
        outdated = self.head is None or blueprint.sizes != before.sizes
        outdated |= before.spec.tokenizer is None and self._separator is not None
        if outdated and blueprint.sizes.complete and not waiting:
            self._build(path)
        is_new = spec.feature_mean != before.spec.feature_mean and not weights_follow
        if is_new and isinstance(self.embedding, Standardise):
            self.embedding.set_statistics(spec.feature_mean or (), spec.feature_std or ())

    def _build(self, word_vectors: str | os.PathLike[str] | None) -> None:
        sizes, vectors = self._blueprint.sizes, None
        if sizes.revision is None:
            newer = self._takes_revision_2() and self.data_spec.tokenizer is not None
            sizes = replace(sizes, revision=2 if newer else 1)
            self._blueprint = replace(self._blueprint, sizes=sizes)
        assert sizes.num_classes is not None
        width = sizes.input_size or sizes.embedding_dim or built_width(self.encoder)
        width = width or self._default_width()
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

    def _takes_revision_2(self) -> bool:
        return self._has_default_encoder

    def _default_width(self) -> int:
        return _EMBEDDING_DIM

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
                f"{type(self).__name__} has no layers yet. Give it {self._size_argument} and "
                "either vocab_size or input_size, or fit it with a DataModule such as "
                "TextClassificationData (which word_vectors needs), or restore a checkpoint."
            )
        return self.head

    def _may_read_batches_otherwise(self) -> bool:
        return True  # its forward is the subclass's

    def _parameter_groups(self) -> list[dict[str, Any]]:
        if not isinstance(self.encoder, PretrainedEncoder):
            return super()._parameter_groups()
        pretrained = self.encoder._pretrained_parameters()
        known = set(pretrained)
        new = [parameter for parameter in self.parameters() if parameter not in known]
        head: dict[str, Any] = {"params": new}
        if self.encoder._is_frozen and self.learning_rate is None and not self._make_optimizer:
            head["lr"] = _RATE_ON_FROZEN
        return [head, {"params": pretrained, "lr": self.encoder.learning_rate}]


def check_inputs(inputs: Tensor, lengths: Tensor, sizes: Sizes) -> None:
    """Refuse what a model of these sizes cannot read. It never syncs with a device."""
    width = sizes.input_size
    expected = f"floats of shape [batch, time, {width}]" if width else "ids of shape [batch, time]"
    if not isinstance(inputs, Tensor):
        raise InputError(f"inputs is a {type(inputs).__name__}, but must hold {expected}.")
    has_shape = inputs.ndim >= 2 and inputs.shape[2:] == ((width,) if width else ())
    if not has_shape or inputs.is_floating_point() != bool(width):
        raise InputError(
            f"inputs has shape {tuple(inputs.shape)} and dtype {inputs.dtype}, but must hold "
            f"{expected}."
        )
    check_lengths(lengths, inputs)
    if sizes.vocab_size and inputs.numel() and (known := host_copies(inputs, lengths)):
        _check_ids(known[0], known[1], sizes.vocab_size)


def _check_ids(ids: Tensor, lengths: Tensor, vocab_size: int) -> None:
    """Refuse a token id outside the vocabulary. Any id may stand in the padding."""
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= vocab_size:
        real = ids[length_mask(lengths, ids)].long()
        if len(stray := real[(real < 0) | (real >= vocab_size)]):
            raise InputError(
                f"inputs holds the token id {int(stray[0])}, but vocab_size is {vocab_size}, so "
                f"ids must be from 0 to {vocab_size - 1}."
            )
