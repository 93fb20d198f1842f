"""What every masked loss module can do, and how to write one."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_ext._core import (
    InputError,
    RecordsArguments,
    align_mask,
    check_choice,
    construct,
    overrides,
)
from lightning_ext.losses._checks import keep_present, widen
from lightning_ext.losses._masking import Elementwise, OwnFormula, apply_masked
from lightning_ext.losses._reduction import REDUCTIONS, Reduction, Scores, reduce, to_terms
from lightning_ext.losses._terms import LossTerms


class MaskedLossBase(nn.Module, RecordsArguments):
    """The base of every masked loss. A subclass writes `elementwise`.

    The base adds masks, NaN targets, weights and reductions. A module's checkpoint records the
    arguments that the loss was made with.

    Args:
        reduction: ``"mean"`` over the counted elements, ``"sample_mean"`` (the mean of each
            non-empty row's mean), ``"sum"``, or ``"none"`` (zero where masked).

    Example:
        >>> class PoissonLoss(MaskedLossBase):
        ...     def elementwise(self, input, target):
        ...         return input.exp() - target * input
        >>> PoissonLoss()(torch.zeros(3), torch.tensor([2.0, torch.nan, 5.0]))
        tensor(1.)
    """

    _formula_name = "elementwise"

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.reduction = reduction

    def elementwise(self, input: Tensor, target: Tensor) -> Tensor:
        """Return each element's loss, which must depend on that element alone.

        It never sees what is under the mask: there it gets copies of an element that counts.

        Args:
            input: At least ``float32``. It has the target's shape, and may have further
                dimensions after that, such as one for a distribution's parameters.
            target: The result has this shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define elementwise(input, target).")

    def to_predictions(self, input: Tensor) -> Tensor:
        """Return a model's output as metrics take it, such as probabilities in place of logits."""
        return input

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

    def _scores(self, input: Tensor, target: Tensor, mask: Tensor | None) -> Scores:
        if input.shape[: target.ndim] != target.shape:
            raise InputError(
                f"target has shape {tuple(target.shape)}, but input has shape "
                f"{tuple(input.shape)}, which must start with it. Nothing is broadcast."
            )
        input, keep = widen(input), keep_present(target, mask)
        if target.is_floating_point():
            target = target.to(input.dtype)
        formula = OwnFormula(self.elementwise, self._formula_name)
        return Scores(apply_masked(formula, input, target, keep), keep)

    def _formula(self, known: type, *, over_classes: bool = False) -> Elementwise:
        """Return `elementwise`. That of the class ``known`` is defined at zero, so masks faster."""
        if overrides(self, known, "elementwise"):
            return OwnFormula(self.elementwise, self._formula_name, over_classes)
        return self.elementwise

    def _current_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments, with any that was since set as an attribute."""
        with torch.random.fork_rng(devices=[]):
            as_made = construct(type(self), self._arguments)
        changed = {
            name: getattr(self, name)
            for name in self._arguments
            if _differ(getattr(self, name, None), getattr(as_made, name, None))
        }
        return self._arguments | changed


def _differ(first: Any, second: Any) -> bool:
    """Compare two settings. Parameters and modules are none: the weights carry those."""
    if isinstance(first, nn.Parameter | nn.Module):
        return False
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.to(second).tolist() != second.tolist()
    return type(first) is not type(second) or repr(first) != repr(second)


def in_full(keep: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor:
    """Return ``keep`` with one boolean for each element."""
    if keep is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    return keep.expand(shape).contiguous()
