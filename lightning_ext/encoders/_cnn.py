"""Convolutions over windows of several widths."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ext._utils.errors import InputError, check_count, check_fraction
from lightning_ext.encoders._base import (
    Encoder,
    Lengths,
    as_lengths,
    clear_padding,
    note_built_width,
)


class CNNEncoder(Encoder):
    """Convolutions of several widths, each followed by a ReLU, with their outputs concatenated.

    A window that reaches past either end of its sequence sees zeros there.

    Args:
        num_filters: The number of filters of each width.
        kernel_sizes: The widths.
        num_layers: How many such layers are stacked.
        dropout: Dropout between layers.

    Example:
        >>> import torch
        >>> encoder = CNNEncoder(num_filters=8, kernel_sizes=(2, 3))
        >>> encoder.build(input_size=4)  # a model calls this for you
        >>> encoder(torch.randn(2, 5, 4), torch.tensor([5, 3])).shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        num_filters: int = 128,
        kernel_sizes: Sequence[int] = (1, 2, 3, 4),
        num_layers: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        num_filters = check_count("num_filters", num_filters)
        num_layers = check_count("num_layers", num_layers)
        check_fraction("dropout", dropout)
        if not isinstance(kernel_sizes, Collection) or not len(kernel_sizes):
            raise InputError(f"kernel_sizes is {kernel_sizes!r}, but must list one width or more.")
        self.num_filters = num_filters
        self.kernel_sizes = tuple(check_count("each of kernel_sizes", k) for k in kernel_sizes)
        self.num_layers = num_layers
        self.dropout = dropout
        self.output_size = num_filters * len(kernel_sizes)

    def build(self, input_size: int) -> None:
        note_built_width(self, input_size)
        sizes = [input_size] + [self.output_size] * (self.num_layers - 1)
        self.layers = nn.ModuleList(
            _Convolutions(size, self.num_filters, self.kernel_sizes) for size in sizes
        )

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        lengths = as_lengths(lengths)
        for depth, layer in enumerate(self.layers):
            if depth:
                x = F.dropout(x, self.dropout, self.training)
            x = layer(clear_padding(x, lengths))
        return x


class _Convolutions(nn.Module):
    """Linear layers on shifted copies: ``Conv1d`` plans again for each length that it meets."""

    def __init__(self, input_size: int, num_filters: int, kernel_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel_sizes = kernel_sizes
        self.filters = nn.ModuleList(nn.Linear(k * input_size, num_filters) for k in kernel_sizes)

    def forward(self, x: Tensor) -> Tensor:
        widest = max(self.kernel_sizes)
        padded = F.pad(x, (0, 0, widest // 2, (widest - 1) // 2))
        shifted = [padded.narrow(1, shift, x.shape[1]) for shift in range(widest)]
        features = [
            filters(torch.cat(shifted[widest // 2 - k // 2 :][:k], dim=2))
            for k, filters in zip(self.kernel_sizes, self.filters, strict=True)
        ]
        return torch.cat(features, dim=2).relu_()
