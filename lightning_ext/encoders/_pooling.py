"""From ``[batch, time, width]`` to ``[batch, width]``, over real positions. Empty rows give 0."""

import math

import torch
from torch import Tensor, nn

from lightning_ext._core import length_mask, send
from lightning_ext.encoders._base import Pooling
from lightning_ext.encoders._padding import attended, clear_padding


class Pooler(nn.Module):
    """Pool by name.

    Args:
        kind: Which pooling.
        width: The width of the features.
        bidirectional: The second half of the features was read backwards, so that its last state
            is at the first position.
    """

    def __init__(self, kind: Pooling, width: int, *, bidirectional: bool = False) -> None:
        super().__init__()
        self.kind = kind
        self.bidirectional = bidirectional
        if kind == "attention":
            self.query = nn.Parameter(torch.zeros(width))  # so it starts as the mean

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        lengths = send(lengths, features.device).long()
        return self._pool(features, lengths).where(lengths.unsqueeze(1) > 0, 0)

    def _pool(self, features: Tensor, lengths: Tensor) -> Tensor:
        if self.kind == "first":
            return features.select(1, 0)
        if self.kind == "last":
            positions = (lengths - 1).clamp(min=0).unsqueeze(1).repeat(1, features.shape[2])
            if self.bidirectional:
                positions[:, features.shape[2] // 2 :] = 0
            return features.gather(1, positions.unsqueeze(1)).squeeze(1)
        if self.kind == "max":
            real = length_mask(lengths, features).unsqueeze(2)
            positions = features.detach().where(real, -math.inf).max(dim=1, keepdim=True).indices
            return features.gather(1, positions).squeeze(1)

        # A mean as a weighted sum: a plain sum of a long row can overflow in half precision.
        features = clear_padding(features, lengths)
        scores = features @ self.query if self.kind == "attention" else features.new_zeros(())
        weights = scores.where(attended(lengths, features), -math.inf).softmax(dim=1)
        return (weights.to(features.dtype).unsqueeze(1) @ features).squeeze(1)
