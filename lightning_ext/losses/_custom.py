"""Mask an elementwise loss that the user brings."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_ext._core import InputError
from lightning_ext.losses._base import MaskedLossBase
from lightning_ext.losses._checks import Numbers, check_same_shape
from lightning_ext.losses._reduction import Reduction, Scores


class MaskedLoss(MaskedLossBase):
    """Adds masking to any elementwise loss.

    ``fn`` never sees a masked value: at those positions it gets copies of an unmasked element. So
    it may be undefined at zero, reject values outside its domain, or have parameters.

    ```text
    loss = fn(input, target)
    ```

    Args:
        fn: A function or module that maps ``input`` and ``target``, of one shape, to a loss of
            that shape. Each element must depend only on the same element of the arguments.
        reduction: ``"mean"``, ``"sample_mean"``, ``"sum"`` or ``"none"``, as in `MaskedLossBase`.
        column_weights: A weight for each column, as in `MaskedLossBase`.

    Example:
        >>> import torch
        >>> relative_error = MaskedLoss(lambda input, target: (input / target - 1).abs())
        >>> relative_error(torch.ones(2), torch.tensor([2.0, 0.0]), torch.tensor([True, False]))
        tensor(0.5000)
    """

    _formula_name = "fn"

    # With a narrower return type, YAML would refuse every function that has no annotations.
    def __init__(
        self,
        fn: nn.Module | Callable[..., Any],
        *,
        reduction: Reduction = "mean",
        column_weights: Numbers | None = None,
    ) -> None:
        super().__init__(reduction=reduction, column_weights=column_weights)
        if isinstance(fn, type) or not callable(fn):
            raise InputError(
                f"fn is {fn!r}, but must be a function or an instance of a module, "
                "such as nn.SmoothL1Loss(reduction='none')."
            )
        self.fn = fn

    def elementwise(self, input: Tensor, target: Tensor) -> Tensor:
        values: Tensor = self.fn(input, target)
        return values

    def _scores(self, input: Tensor, target: Tensor, mask: Tensor | None) -> Scores:
        check_same_shape(input, target)  # torch's losses would broadcast
        return super()._scores(input, target, mask)
