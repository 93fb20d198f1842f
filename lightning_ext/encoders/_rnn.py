"""LSTM and GRU encoders."""

from typing import Literal

import torch
from torch import Tensor, nn

from lightning_ext._core import check_choice, check_count, check_fraction, to_host
from lightning_ext.encoders._base import Encoder
from lightning_ext.encoders._padding import (
    Lengths,
    as_lengths,
    check_lengths,
    clear_padding,
)
from lightning_ext.encoders._recurrence import run_grouped, run_packed

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}


class RNNEncoder(Encoder):
    """An LSTM or GRU, whose outputs equal torch's on packed sequences.

    Args:
        cell: ``"lstm"`` or ``"gru"``.
        hidden_size: The width of one direction.
        num_layers: How many layers are stacked.
        bidirectional: Whether to read backwards too, which doubles the output's width.
        dropout: Dropout between layers.

    Attributes:
        rnn: The ``nn.LSTM`` or ``nn.GRU`` that holds the weights.

    Example:
        >>> import torch
        >>> encoder = RNNEncoder("gru", hidden_size=8)
        >>> encoder.build(input_size=4)  # a model calls this for you
        >>> encoder(torch.randn(2, 5, 4), torch.tensor([5, 3])).shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        cell: Literal["lstm", "gru"] = "lstm",
        hidden_size: int = 128,
        num_layers: int = 1,
        bidirectional: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("cell", cell, _CELLS)
        hidden_size = check_count("hidden_size", hidden_size)
        num_layers = check_count("num_layers", num_layers)
        check_fraction("dropout", dropout)
        self.cell = cell
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bidirectional = bidirectional
        self.dropout = dropout
        self.output_size = hidden_size * (2 if bidirectional else 1)

    def build(self, input_size: int) -> None:
        self.rnn: nn.RNNBase = _CELLS[self.cell](
            input_size,
            self.hidden_size,
            self.num_layers,
            batch_first=True,
            dropout=self.dropout if self.num_layers > 1 else 0.0,
            bidirectional=self.bidirectional,
        )

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        lengths = as_lengths(lengths)
        on_host = to_host(lengths)
        check_lengths(on_host, x)
        # An empty row runs for one step, on zeros.
        return self._run(clear_padding(x, lengths), on_host.long().clamp(min=1))

    def _run(self, x: Tensor, steps: Tensor) -> Tensor:
        if not x.is_cpu:  # cuDNN is at its best on packed sequences
            return run_packed(self.rnn, x, steps)
        # A CPU has a fast kernel for padded ones only, which fails under autocast on processors
        # without bfloat16.
        with torch.autocast("cpu", enabled=False):
            x = x.to(next(self.rnn.parameters()).dtype)
            features: Tensor = run_grouped(self.rnn, x, steps)
        return features
