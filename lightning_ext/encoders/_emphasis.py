"""How much each position of a bag of n-grams counts, given the tokens around it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext._core import in_onnx_export
from lightning_ext.encoders._constant import Constant

# Chosen by cross-validation on the training files of TREC, Banking77, reviews and GoEmotions.
_DECAYS = (0.9, 0.6, -0.6)  # for each position; a negative one reaches backwards
_REACH = 8
_BOUND = 2.0  # on the logarithm of a weight

NUM_CUES = len(_DECAYS)


class Emphasis(nn.Module):
    """Lets a feature raise or lower the weight of its neighbors, as "but" and "not" do.

    Each feature has a learned cue for each decay, which fades with the distance. A position's
    weight is the exponential of the cues that reach it, so at first every weight is 1.

    Args:
        num_features: The first stands for no feature, and has no cues.
        gain: On the cues, and so on how fast they learn.
    """

    _may_be_idle = True  # tells the gradient check that texts of one token give no gradient

    def __init__(self, num_features: int, gain: float) -> None:
        super().__init__()
        self.cues = nn.Parameter(torch.zeros(num_features, NUM_CUES))
        decays = torch.tensor(_DECAYS, dtype=torch.float32, device="cpu").unsqueeze(1)
        distances = torch.arange(_REACH, -_REACH - 1, -1, device="cpu") * decays.sign()
        self.fading = Constant(gain * (distances > 0) * decays.abs() ** distances)

    def forward(self, features: Tensor) -> Tensor:
        """Return ``[batch, time]`` for indices ``[batch, time, any]``, which are 0 at padding."""
        cues = F.embedding(features, self.cues, padding_idx=0).sum(2)
        padded, width = F.pad(cues, (0, 0, _REACH, _REACH)), 2 * _REACH + 1
        if in_onnx_export() or torch.compiler.is_compiling():  # `unfold` would bound the length
            windows = torch.stack([padded.narrow(1, at, cues.shape[1]) for at in range(width)], 3)
        else:
            windows = padded.unfold(1, width, 1)
        total = (windows * self.fading.on(cues.device)).sum((2, 3))
        return (_BOUND * (total / _BOUND).tanh()).exp()
