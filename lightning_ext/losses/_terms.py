"""A loss kept as a total and a count, so that it can be added up before it is divided."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LOSS_TERMS_KEY = "loss_terms"
"""Where a training step's outputs hold its micro-batch's detached `LossTerms`."""

NAMED_TERMS_KEY = "named_loss_terms"
"""Where they hold those of each loss, by name, if there are several."""


@dataclass(frozen=True)
class LossTerms:
    """A mean's numerator and divisor. Their sums over batches give the mean of one large batch.

    Attributes:
        total: The summed loss, a 0-dim tensor.
        count: The mean's divisor, a 0-dim tensor (a plain number becomes one). The losses count
            elements and rows in ``int64``, which stays exact, and sum weights as floats.

    Example:
        >>> first = LossTerms(torch.tensor(9.0), torch.tensor(3))
        >>> second = LossTerms(torch.tensor(1.0), torch.tensor(1))
        >>> (first + second).mean()
        tensor(2.5000)
    """

    total: Tensor
    count: Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.count, Tensor):  # such as len(batch)
            count = torch.full((), self.count, device=self.total.device)
            object.__setattr__(self, "count", count)

    def __add__(self, other: "LossTerms") -> "LossTerms":
        if not isinstance(other, LossTerms):
            return NotImplemented
        return LossTerms(self.total + other.total, self.count + other.count)

    def mean(self) -> Tensor:
        """Return ``total / count``, or a zero that is attached to the graph if the count is 0."""
        return divide(self.total, self.count)

    def detach(self) -> "LossTerms":
        """Return the same values, detached from the graph."""
        return LossTerms(self.total.detach(), self.count.detach())


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the type to compute in: half precision overflows in a square or a sum."""
    return dtype if dtype == torch.float64 else torch.float32


def divide(total: Tensor, count: Tensor) -> Tensor:
    """Return ``total / count``, and zero where the count is zero, without reading either."""
    count = count.to(at_least_float32(total.dtype))
    return total / count.masked_fill(count == 0, math.inf)
