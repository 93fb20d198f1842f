"""No context at all: the fastest encoder."""

from torch import Tensor

from lightning_ext.encoders._base import Encoder


class BagEncoder(Encoder):
    """Pass the embeddings through, so that pooling makes a bag of them, as fastText does."""

    default_pooling = "mean"

    def build(self, input_size: int) -> None:
        self.output_size = input_size

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return x
