"""What a sequence model is built from, and the one place where that is decided."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lightning_ext._utils.errors import InputError, check_count
from lightning_ext.text import DataSpec

_LEARNT = ("class_counts", "calibration", "network_share")


@dataclass(frozen=True)
class Sizes:
    """``None`` means not known yet, or not needed.

    ``revision`` says which layers the defaults stand for, so that weights keep their model: 1 for
    those that know tokens by id alone, and 2 for those that also know how each is spelt.
    ``num_features`` is of the linear model, once the training rows have decided it.
    """

    num_classes: int | None = None
    vocab_size: int | None = None
    input_size: int | None = None
    embedding_dim: int | None = None
    revision: int | None = None
    num_features: int | None = None

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is not None:
                object.__setattr__(self, name, check_count(name, size))
        if self.vocab_size and self.input_size:
            raise InputError(
                "The inputs are described both as token ids (vocab_size, or text data) and as "
                "float features (input_size, or feature data). A model reads one or the other."
            )

    @property
    def complete(self) -> bool:
        """Whether the layers can be made."""
        return bool(self.num_classes and (self.vocab_size or self.input_size))


@dataclass(frozen=True)
class Blueprint:
    """All that a sequence model has besides its arguments and weights.

    Attributes:
        sizes: Of its layers.
        spec: Its tokenizer, labels and statistics.
        class_counts: For balanced weights, how often each class was present, and was known.
        calibration: Its temperature or thresholds.
        network_share: Of its logits, beside the linear model's, unless that is a half.
    """

    sizes: Sizes = field(default_factory=Sizes)
    spec: DataSpec = field(default_factory=DataSpec)
    class_counts: Sequence[Sequence[int]] = ()
    calibration: Mapping[str, Any] = field(default_factory=dict)
    network_share: float | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names in the order of the logits: their numbers, if they have no others."""
        return self.spec.labels or tuple(map(str, range(self.sizes.num_classes or 0)))

    def to_json(self) -> str:
        """Return the form that is stored with the weights."""
        sizes = asdict(self.sizes)
        if self.sizes.revision == 1:
            del sizes["revision"], sizes["num_features"]
        learnt = {name: value for name in _LEARNT if (value := getattr(self, name))}
        return json.dumps({"sizes": sizes, "data": self.spec.to_dict(), **learnt})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Blueprint":
        """Undo `to_json`. What format version 1 lacks has the value that it then meant."""
        stored = json.loads(text)
        sizes, spec = Sizes(**{"revision": 1} | stored["sizes"]), DataSpec.from_dict(stored["data"])
        return cls(sizes, spec, **{name: stored[name] for name in _LEARNT if name in stored})


def settle(
    given: Blueprint, trained: Blueprint | None = None, data: DataSpec | None = None
) -> Blueprint:
    """Combine all that is known. Each source fills in only what those before it leave open.

    1. ``trained``: what the weights were made for, in a checkpoint or in the built model.
    2. ``given``: the constructor's arguments, and a pretrained encoder's vocabulary.
    3. ``data``: what the DataModule learned from its training rows.

    A size or a list of labels on which two of them disagree is refused. What none of them knows,
    which can only be the embedding's width, is left to the default.
    """
    trained = trained or Blueprint()
    wanted = asdict(given.sizes) | {"labels": given.spec.labels}
    for name, value in (asdict(trained.sizes) | {"labels": trained.spec.labels}).items():
        if value is not None and wanted[name] not in (None, value):
            raise InputError(
                f"{name} is {wanted[name]}, but the weights were trained with {value}. To reuse "
                "a part of them, load it into a new model: new.encoder.load_state_dict(...)."
            )
    spec = DataSpec(**_first_known(trained.spec, given.spec, data or DataSpec()))
    if data is not None and data.tokenizer is not None:  # the model's, perhaps made one of pairs
        spec = replace(spec, tokenizer=data.tokenizer)
    sizes = Sizes(**_first_known(trained.sizes, given.sizes))

    for name, needed in (
        ("num_classes", spec.labels and len(spec.labels)),
        ("vocab_size", spec.tokenizer and spec.tokenizer.vocab_size),
        ("input_size", spec.feature_mean and len(spec.feature_mean)),
    ):
        known = getattr(sizes, name)
        if needed and known is None:
            sizes = replace(sizes, **{name: needed})
        elif needed and known != needed and not (name == "vocab_size" and known > needed):
            raise InputError(f"{name} is {known}, but the data needs {needed}. Leave {name} out.")
    return replace(trained, sizes=sizes, spec=spec)


def _first_known(*sources: object) -> dict[str, Any]:
    return {k: v for source in reversed(sources) for k, v in vars(source).items() if v is not None}
