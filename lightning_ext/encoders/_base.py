"""What an encoder is."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor, nn

from lightning_ext._core import RecordsArguments

Pooling = Literal["last", "first", "mean", "max", "attention"]


class Encoder(nn.Module, RecordsArguments, ABC):
    """The base class of encoders, which map ``[batch, time, input_size]`` to features.

    Any ``nn.Module`` with ``build``, ``output_size`` and ``forward`` works as an encoder. If it
    derives from this class, checkpoints also record its arguments, and so restore it.

    Attributes:
        output_size: The width of the features, known after ``build`` at the latest.
        default_pooling: The pooling that a model uses with it by default.

    Example:
        >>> class Projection(Encoder):
        ...     output_size = 8
        ...
        ...     def build(self, input_size):
        ...         self.linear = nn.Linear(input_size, self.output_size)
        ...
        ...     def forward(self, x, lengths):
        ...         return self.linear(x).relu()
        >>> from lightning_ext import SequenceClassifier
        >>> SequenceClassifier(Projection(), input_size=4, num_classes=3).head
        Linear(in_features=8, out_features=3, bias=True)
    """

    output_size: int
    default_pooling: Pooling = "max"

    @abstractmethod
    def build(self, input_size: int) -> None:
        """Create the layers for inputs of this width."""

    @abstractmethod
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Encode sequences that are padded on the right. Outputs at the padding are ignored."""
