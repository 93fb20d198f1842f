"""What a DataModule asks about its targets."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_ext.data._batches import FlatSequences, Targets
from lightning_ext.data._examples import Examples
from lightning_ext.text import DataSpec, EncodedTexts, TaskName


class Encoded(NamedTuple):
    """Examples as numbers, a sequence for each. A sentence that was cut is here as its pieces."""

    spec: DataSpec
    examples: Examples
    sequences: FlatSequences


class Codec(ABC):
    """Describes a kind of target to the model, and encodes it as the model's task takes it.

    Attributes:
        task: The models' name for this kind of target.
        per_position: Whether there is a target for each position, and not for each sequence.
    """

    task: TaskName
    per_position = False

    @abstractmethod
    def is_described(self, spec: DataSpec) -> bool:
        """Say whether ``spec`` holds all that a model needs to know of the targets."""

    @abstractmethod
    def describe(self, known: DataSpec, train: Examples) -> DataSpec:
        """Add what `is_described` asks for. Refuse rows that nothing can be learned from."""

    @abstractmethod
    def check(self, examples: Examples, spec: DataSpec) -> None:
        """Refuse labels that `encode` would refuse, without the cost of encoding."""

    @abstractmethod
    def strata(self, examples: Examples) -> Sequence[Hashable]:
        """Return for each example the group that the validation split keeps in proportion."""

    @abstractmethod
    def encode(self, examples: Examples, spec: DataSpec, tokens: EncodedTexts | None) -> Targets:
        """Return the targets of labelled examples. ``tokens`` are their inputs, if text."""

    def with_targets(
        self,
        values: NDArray[Any],
        offsets: NDArray[np.int64],
        examples: Examples,
        spec: DataSpec,
        tokens: EncodedTexts | None = None,
    ) -> Encoded:
        """Join inputs, as ``FlatSequences`` takes them, to their targets if they have any."""
        targets = self.encode(examples, spec, tokens) if examples.labels else None
        sequences = FlatSequences(values, offsets, targets, per_position=self.per_position)
        return Encoded(spec, examples, sequences)
