"""A classifier's first layer: token ids or float features in, vectors with clean padding out."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_ext._core import length_mask
from lightning_ext.encoders._padding import clear_padding

_INITIAL_STD = 0.1  # torch's 1.0 leaves a rare word mostly noise for the whole of a short run


class TokenEmbedding(nn.Embedding):
    """An embedding that drops whole tokens in training, and gives zeros at the padding."""

    def __init__(self, vocab_size: int, embedding_dim: int, token_dropout: float) -> None:
        super().__init__(vocab_size, embedding_dim)
        self.token_dropout = token_dropout

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_INITIAL_STD)

    @torch.no_grad()
    def load_vectors(self, vectors: Mapping[int, NDArray[np.float32]]) -> None:
        """Put in pretrained rows, and bring the others to their scale."""
        rows = torch.from_numpy(np.stack(list(vectors.values()))).to(self.weight)
        self.weight *= rows.square().mean().sqrt() / _INITIAL_STD
        self.weight[list(vectors)] = rows

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:  # type: ignore[override]
        keep = length_mask(lengths, ids)
        vectors = super().forward(ids.long().where(keep, 0))
        if self.training and self.token_dropout:
            keep = keep & (torch.rand(ids.shape, device=ids.device) >= self.token_dropout)
        return vectors * keep.unsqueeze(2).to(vectors.dtype)


class Standardise(nn.Module):
    """Centre and scale features by the training rows' statistics, once those are set."""

    mean: Tensor
    std: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("std", torch.ones(input_size))

    def set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Use these from now on. A constant feature is only centred."""
        self.mean = self.mean.new_tensor(mean)
        self.std = self.std.new_tensor([value or 1.0 for value in std])

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        return clear_padding((features.to(self.mean.dtype) - self.mean) / self.std, lengths)
