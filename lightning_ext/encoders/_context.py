"""The default tagger's encoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext.encoders._base import Encoder
from lightning_ext.encoders._padding import Lengths, as_lengths, clear_padding


class ContextEncoder(Encoder):
    """Residual convolutions, each over a position and one neighbour on either side.

    Args:
        hidden_size: The width of all layers.
        dilations: For each layer, how far away those neighbours are.
        dropout: On the input. Half of it acts on each layer's output.
    """

    def __init__(
        self, hidden_size: int = 192, dilations: Sequence[int] = (1, 1), dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.output_size = hidden_size
        self.dilations = tuple(dilations)
        self.dropout = dropout

    def build(self, input_size: int) -> None:
        width = self.output_size
        self.projection = nn.Linear(input_size, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.dilations)
        self.filters = nn.ModuleList(nn.Linear(3 * width, width) for _ in self.dilations)
        self.last_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        lengths, time = as_lengths(lengths), x.shape[1]
        x = self.projection(F.dropout(x, self.dropout, self.training))
        for reach, norm, filters in zip(self.dilations, self.norms, self.filters, strict=True):
            padded = F.pad(clear_padding(norm(x), lengths), (0, 0, reach, reach))
            windows = torch.cat([padded.narrow(1, at * reach, time) for at in range(3)], dim=2)
            x = x + F.dropout(filters(windows).relu(), self.dropout / 2, self.training)
        features: Tensor = self.last_norm(x)
        return features
