"""What an encoder is."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor, nn

from lightning_ext._core import RecordsArguments

Pooling = Literal["last", "first", "mean", "max", "attention"]


class Encoder(nn.Module, RecordsArguments, ABC):
    """Turns ``[batch, time, input_size]`` into ``[batch, time, output_size]``.

    Any ``nn.Module`` with ``build``, ``output_size`` and ``forward`` serves as an encoder.
    Deriving from this class adds one thing: checkpoints record the constructor's arguments, so
    they restore the encoder too.

    Attributes:
        output_size: The width of the features, known after ``build`` at the latest.
        default_pooling: What a classifier pools with, unless it is told.
    """

    output_size: int
    default_pooling: Pooling = "max"

    @abstractmethod
    def build(self, input_size: int) -> None:
        """Make the layers for inputs of this width."""

    @abstractmethod
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Encode sequences that are padded on the right. Outputs at the padding mean nothing."""
