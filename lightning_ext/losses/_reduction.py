"""From a loss for each element to one number, or to a total and a count."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_ext._utils.errors import InputError, check_choice
from lightning_ext._utils.masks import align
from lightning_ext.losses._checks import first_outside
from lightning_ext.losses._terms import LossTerms, divide

Reduction = Literal["mean", "sample_mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


class Scores(NamedTuple):
    """An elementwise loss before its reduction.

    Attributes:
        values: Each element's loss, zero where it is masked.
        keep: Which elements count, or ``None`` for all.
        shares: What each element adds to the count, where that is not simply 1 if it is kept.
    """

    values: Tensor
    keep: Tensor | None
    shares: Tensor | None = None


def reduce(scores: Scores, weights: Tensor | None, reduction: Reduction) -> Tensor:
    """Return the loss as the user asked for it."""
    check_choice("reduction", reduction, REDUCTIONS)
    scores = weigh(scores, weights)
    if reduction == "none":
        return scores.values
    if reduction == "sum":
        return scores.values.sum()
    if reduction == "mean" and scores.shares is None and scores.keep is None:
        return scores.values.sum() / max(scores.values.numel(), 1)
    return to_terms(scores, None, reduction).mean()


def to_terms(scores: Scores, weights: Tensor | None, reduction: Reduction) -> LossTerms:
    """Return the total and the count of one of the two means."""
    scores = weigh(scores, weights)
    if reduction == "mean":
        return LossTerms(scores.values.sum(), count(*scores))
    if reduction == "sample_mean":
        return _row_means(scores)
    raise InputError(
        f"reduction is {reduction!r}, but only a mean has a total and a count. "
        "Build the loss with reduction='mean' or 'sample_mean'."
    )


def count(values: Tensor, keep: Tensor | None, shares: Tensor | None) -> Tensor:
    """Return the divisor of a mean of ``values``: summed shares, or an exact number of them."""
    if shares is not None:
        return shares.expand_as(values).sum()
    if keep is None or values.numel() == 0:
        return torch.full((), values.numel(), dtype=torch.int64, device=values.device)
    kept = keep.count_nonzero()
    return kept if keep.shape == values.shape else kept * (values.numel() // keep.numel())


def weigh(scores: Scores, weights: Tensor | None) -> Scores:
    """Multiply the losses, and their shares of the count, by a weight for each element."""
    if weights is None:
        return scores
    values, keep, shares = scores
    weights = align(weights, values.shape, name="weights", to="the elementwise loss")
    weights = weights.to(values.dtype)
    if keep is not None:
        weights = weights.where(keep, 0)
    if (stray := first_outside(weights, None, 0, math.inf)) is not None:
        raise InputError(f"weights holds {stray}, but a weight must be at least 0.")
    return Scores(values * weights, keep, weights if shares is None else shares * weights)


def _row_means(scores: Scores) -> LossTerms:
    values, keep, shares = scores
    if shares is None:
        shares = values.new_ones((), dtype=torch.bool) if keep is None else keep
    counts = _row_sums(shares.expand_as(values))
    return LossTerms(divide(_row_sums(values), counts).sum(), counts.count_nonzero())


def _row_sums(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).sum(1) if tensor.ndim > 1 else tensor
