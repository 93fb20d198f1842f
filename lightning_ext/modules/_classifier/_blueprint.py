"""What a classifier is built from, and the one place where that is decided."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lightning_ext._core import InputError, check_count
from lightning_ext.text import DataSpec


@dataclass(frozen=True)
class Sizes:
    """``None`` means not known yet, or not needed.

    ``revision`` says which layers the defaults stand for, so that weights keep their model: 1 for
    those that know tokens by id alone, and 2 for those that also know how each is spelt.
    """

    num_classes: int | None = None
    vocab_size: int | None = None
    input_size: int | None = None
    embedding_dim: int | None = None
    revision: int | None = None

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
    """A classifier's sizes, and its tokenizer, labels and feature statistics."""

    sizes: Sizes = field(default_factory=Sizes)
    spec: DataSpec = field(default_factory=DataSpec)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names in the order of the logits: their numbers, if they have no others."""
        return self.spec.labels or tuple(map(str, range(self.sizes.num_classes or 0)))

    def to_json(self) -> str:
        """Return the form that is stored with the weights."""
        sizes = asdict(self.sizes)
        if self.sizes.revision == 1:
            del sizes["revision"]
        return json.dumps({"sizes": sizes, "data": self.spec.to_dict()})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Blueprint":
        """Undo `to_json`."""
        stored = json.loads(text)
        return cls(Sizes(**{"revision": 1} | stored["sizes"]), DataSpec.from_dict(stored["data"]))


def settle(
    given: Blueprint, trained: Blueprint | None = None, data: DataSpec | None = None
) -> Blueprint:
    """Combine all that is known. Each source fills in only what those before it leave open.

    1. ``trained``: what the weights were made for, in a checkpoint or in the built model.
    2. ``given``: the constructor's arguments, and a pretrained encoder's vocabulary.
    3. ``data``: what the DataModule learnt from its training rows.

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
    return Blueprint(sizes, spec)


def _first_known(*sources: object) -> dict[str, Any]:
    return {k: v for source in reversed(sources) for k, v in vars(source).items() if v is not None}
