"""Notice weights that training has broken, as an update can even with finite gradients."""

import math

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ext._core import read_numbers
from lightning_ext._lightning import gather_for
from lightning_ext.stats import own_part


class Soundness:
    """Remembers which of a model's weights and buffers were unsound from the start."""

    def __init__(self, model: nn.Module) -> None:
        self._meant = set(_unsound(model))

    def broken(self, trainer: Trainer) -> str | None:
        """Return the name of one that has become so since, on any rank."""
        own = [name for name in _unsound(trainer.lightning_module) if name not in self._meant]
        return next((name for rank in gather_for(trainer)(own) for name in rank), None)


def _unsound(model: nn.Module) -> list[str]:
    """Name the weights that hold NaN or inf, and the buffers that hold NaN: inf may be a mask."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    ranges = {}
    for name, tensor in (*weights.items(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.itemsize < 2:
            continue
        if tensor.is_floating_point() and (values := own_part(tensor.detach())).numel():
            ranges[name] = values.aminmax()
    ends = read_numbers([end for pair in ranges.values() for end in pair])
    return [
        name
        for name, low, high in zip(ranges, ends[::2], ends[1::2], strict=True)
        if math.isnan(low) or (name in weights and math.isinf(max(-low, high)))
    ]
