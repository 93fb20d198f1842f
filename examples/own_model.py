"""A subclass with an encoder of its own. See own_model.yaml for how to run it."""

import torch
from torch import nn

from lightning_ext import SequenceClassifier
from lightning_ext.encoders import Encoder


class GatedConvolution(Encoder):
    """Each position looks back over a window, so the padding, on the right, never reaches it."""

    def __init__(self, width: int = 128, window: int = 3):
        super().__init__()
        self.output_size = width
        self.window = window

    def build(self, input_size):
        self.convolution = nn.Conv1d(input_size, 2 * self.output_size, self.window)

    def forward(self, x, lengths):
        x = nn.functional.pad(x.transpose(1, 2), (self.window - 1, 0))
        return nn.functional.glu(self.convolution(x), dim=1).transpose(1, 2)


class SparseClassifier(SequenceClassifier):
    """Adds an L1 penalty on the head, which stays exact under accumulation and DDP."""

    def __init__(self, l1: float = 1e-4, **kwargs):
        super().__init__(**kwargs)
        self.l1 = l1

    def regularizer(self):
        return self.l1 * torch.linalg.vector_norm(self.head.weight, ord=1)
