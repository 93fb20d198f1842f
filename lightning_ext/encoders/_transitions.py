"""A layer that makes the logits of neighbouring words agree on a valid sequence of tags."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext._core import length_mask

_ROUNDS = 4  # of message passing, and so how many words away a tag has an effect
_FORBIDDEN = 1e-4  # not 0, so that a slip in the training tags has a finite loss


class Transitions(nn.Module):
    """Turns scores into the log-marginals of a linear-chain CRF that only forbids some pairs.

    It passes messages between all neighbours at once, for a fixed number of rounds. So a word hears
    from that many on each side, no loop runs over time, and cross-entropy trains it.

    Args:
        allowed: ``[classes + 1, classes + 1]``, true where the column's class may follow the row's.
            The last stands for either end of the sentence.
    """

    weights: Tensor

    def __init__(self, allowed: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", torch.where(allowed, 1.0, _FORBIDDEN))

    def forward(self, scores: Tensor, lengths: Tensor) -> Tensor:
        """Return logits in the shape of ``scores``, which is ``[batch, words, classes]``."""
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        weights = self.weights.to(wide.dtype)
        pairs, time = weights[:-1, :-1], scores.shape[1]
        is_first = (torch.arange(time, device=scores.device) == 0).unsqueeze(1)
        has_next = length_mask(lengths - 1, scores).unsqueeze(2)
        from_left = from_right = torch.zeros_like(wide)
        for _ in range(_ROUNDS):
            rightwards = F.pad(_message(wide + from_left, pairs), (0, 0, 1, 0)).narrow(1, 0, time)
            leftwards = F.pad(_message(wide + from_right, pairs.T), (0, 0, 0, 1)).narrow(1, 1, time)
            from_left = torch.where(is_first, weights[-1, :-1].log(), rightwards)
            from_right = torch.where(has_next, leftwards, weights[:-1, -1].log())
        return (wide + from_left + from_right).to(scores.dtype)


def _message(beliefs: Tensor, pairs: Tensor) -> Tensor:
    return (beliefs.softmax(2) @ pairs).to(beliefs.dtype).log()
