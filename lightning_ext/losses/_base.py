"""What every masked loss module can do."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lightning_ext._core import align_mask, check_choice
from lightning_ext.losses._checks import keep_present
from lightning_ext.losses._reduction import REDUCTIONS, Reduction, Scores, reduce, to_terms
from lightning_ext.losses._terms import LossTerms


class MaskedLossBase(nn.Module, ABC):
    """The type of every masked loss. For a formula of your own, use `MaskedLoss`.

    Args:
        reduction: ``"mean"`` over the counted elements, ``"sample_mean"`` (the mean of each
            non-empty row's mean), ``"sum"``, or ``"none"`` (zero where masked).
    """

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.reduction = reduction

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
    ) -> Tensor:
        """Return the reduced loss.

        Args:
            input: The model's output.
            target: What it should have been.
            mask: True where an element counts, lined up with the leading dimensions. With no mask,
                every element counts unless its target is NaN.
            weights: A weight for each element, lined up in the same way. A mean divides by the sum
                of the counted elements' weights.
        """
        return reduce(self._scores(input, target, mask), weights, self.reduction)

    def terms(
        self,
        input: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        *,
        weights: Tensor | None = None,
    ) -> LossTerms:
        """Return the mean's total and count, not yet divided. The arguments are `forward`'s."""
        return to_terms(self._scores(input, target, mask), weights, self.reduction)

    def counted(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return booleans in the shape of the elementwise loss, true where an element counts."""
        return in_full(keep_present(target, mask), target.shape, target.device)

    def check(self, target: Tensor, mask: Tensor | None = None) -> None:
        """Refuse bad values while they are on the CPU: on a device, nothing reads them."""
        if mask is not None:
            align_mask(mask, target.shape, to="target")

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"

    def _predictions(self, input: Tensor) -> Tensor:
        """Return a model's output as metrics take it: probabilities in place of logits."""
        return input

    @abstractmethod
    def _scores(self, input: Tensor, target: Tensor, mask: Tensor | None) -> Scores:
        """Return the loss of each element."""


def in_full(keep: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor:
    """Return ``keep`` with one boolean for each element."""
    if keep is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    return keep.expand(shape).contiguous()
