"""Two texts in one row of token ids: the first, a separator, then the second."""

import torch
from torch import Tensor, nn

from lightning_ext._core import length_mask, send

NUM_ROLES = 3


def in_second(ids: Tensor, separator: int) -> Tensor:
    """Return True after each row's first separator.

    Example:
        >>> in_second(torch.tensor([[7, 2, 9, 2]]), separator=2)
        tensor([[False, False,  True,  True]])
    """
    is_separator = (ids == separator).long()
    return is_separator.cumsum(1) > is_separator


def token_roles(ids: Tensor, lengths: Tensor, separator: int) -> Tensor:
    """Return 0 for a token that only the first text has, 1 for the second, and 2 if both have it.

    Example:
        >>> token_roles(torch.tensor([[7, 8, 2, 8, 9]]), torch.tensor([5]), separator=2)
        tensor([[0, 2, 0, 2, 1]])
    """
    second, real = in_second(ids, separator), length_mask(lengths, ids)
    opposite = (second.unsqueeze(2) != second.unsqueeze(1)) & real.unsqueeze(1)
    shared = ((ids.unsqueeze(2) == ids.unsqueeze(1)) & opposite).any(2)
    return second.long().masked_fill(shared, 2)


class PairComparison(nn.Module):
    """Pools each text of a pair by itself, and learns from how the two differ and overlap.

    Attributes:
        roles: Added to the tokens' embeddings, so that the encoder sees what the texts share.
    """

    def __init__(self, separator: int, embedding_dim: int, width: int) -> None:
        super().__init__()
        self.separator = separator
        self.roles = nn.Embedding(NUM_ROLES, embedding_dim)
        nn.init.normal_(self.roles.weight, std=0.1)
        self.compare = nn.Linear(4 * width, width)
        self.overlap = nn.Linear(4, width, bias=False)

    def mark(self, vectors: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """Return the embedded tokens with their roles added."""
        roles: Tensor = self.roles(token_roles(ids, lengths, self.separator))
        return vectors + roles * length_mask(lengths, ids).unsqueeze(2)

    def forward(self, features: Tensor, ids: Tensor, lengths: Tensor, pool: nn.Module) -> Tensor:
        """Return ``[batch, width]`` from the encoder's features."""
        real, second = length_mask(lengths, ids), in_second(ids, self.separator)
        start = (real & ~second).sum(1)
        rest = send(lengths, ids.device) - start
        steps = torch.arange(ids.shape[1], device=ids.device)
        moved = (steps + start.unsqueeze(1)).clamp(max=ids.shape[1] - 1)
        u = pool(features, start)
        v = pool(features.gather(1, moved.unsqueeze(2).expand_as(features)), rest)

        roles = token_roles(ids, lengths, self.separator)
        alone = torch.stack([(real & (roles == side)).sum(1) for side in (0, 1)], dim=1).to(u.dtype)
        shares = alone / torch.stack([start, rest], dim=1).clamp(min=1)
        compared: Tensor = self.compare(torch.cat([u, v, (u - v).abs(), u * v], dim=1))
        overlap: Tensor = self.overlap(torch.cat([4 * shares - 2, alone.log1p() - 1], dim=1))
        return (compared + overlap).relu()
