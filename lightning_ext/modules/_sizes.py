"""The sizes of a classifier: given by the user, or settled by the data."""

from dataclasses import dataclass, replace

from lightning_ext._core import InputError, check_count
from lightning_ext.text import DataSpec


@dataclass(frozen=True)
class Sizes:
    """``None`` means not known yet, or not needed."""

    num_classes: int | None
    vocab_size: int | None
    input_size: int | None
    embedding_dim: int | None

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

    def settled_by(self, spec: DataSpec) -> "Sizes":
        """Fill in the unknown sizes from the data, and refuse known ones that contradict it."""
        found = {
            "num_classes": spec.labels and len(spec.labels),
            "vocab_size": spec.tokenizer and spec.tokenizer.vocab_size,
            "input_size": spec.feature_mean and len(spec.feature_mean),
        }
        sizes = {}
        for name, needed in found.items():
            given = getattr(self, name)
            spare_rows = name == "vocab_size" and given and needed and given > needed
            if given and needed and given != needed and not spare_rows:
                raise InputError(
                    f"{name} is {given}, but the data needs {needed}. Leave {name} out."
                )
            sizes[name] = given or needed or None
        return replace(self, **sizes)
