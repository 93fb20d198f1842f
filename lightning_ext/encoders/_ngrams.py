"""A linear model of tokens and token pairs, whose scores are averaged with a network's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext._core import length_mask

# Chosen on validation folds. Checkpoints of format 1 depend on them, so they cannot change.
_ROWS_PER_TOKEN, _MAX_WEIGHTS = 8, 1_500_000
_GAIN = 3.5  # on the scores, and so on how fast they learn


class NGramScores(nn.Module):
    """Sums hashed rows, one for each token and one for each pair of neighbours.

    With a few thousand examples it is about as accurate as a network, and makes other mistakes. Its
    size is capped, because the optimizer visits every row on every step.
    """

    def __init__(self, vocab_size: int, num_classes: int) -> None:
        super().__init__()
        rows = min(_ROWS_PER_TOKEN * vocab_size, _MAX_WEIGHTS // num_classes) | 1
        self.weight = nn.Parameter(torch.zeros(rows, num_classes))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        real = length_mask(lengths, ids)
        ids = ids.long()
        previous = F.pad(ids, (1, 0)).narrow(1, 0, ids.shape[1])
        grams = torch.stack([ids, previous * 1_000_003 + ids * 7919 + 13], dim=2)
        scores = F.embedding(grams % len(self.weight), self.weight)
        shares = real * (_GAIN * real.sum(1, keepdim=True).clamp(min=1).to(scores.dtype).rsqrt())
        return (scores.sum(2) * shares.unsqueeze(2)).sum(1)
