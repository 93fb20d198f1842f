"""No context at all: the fastest encoder."""

from torch import Tensor

from lightning_ext.encoders._base import Encoder


class BagEncoder(Encoder):
    """Passes the embeddings through, so that pooling gives a bag of embeddings, as in fastText.

    Example:
        >>> import torch
        >>> encoder = BagEncoder()
        >>> encoder.build(input_size=4)  # a model calls this for you
        >>> encoder(torch.randn(2, 5, 4), torch.tensor([5, 3])).shape
        torch.Size([2, 5, 4])
    """

    default_pooling = "mean"

    def build(self, input_size: int) -> None:
        self.output_size = input_size

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return x
