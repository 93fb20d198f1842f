"""Every loss, with data for it and a reference in plain torch that sees selected elements only."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_ext import losses
from tests.support.devices import as_if_on_accelerator

PATHS = ["small", "bitwise", "accelerator"]
REDUCTIONS = ["mean", "sample_mean", "sum", "none"]
SHAPE = (4, 5, 3)
CLASS_WEIGHT = torch.tensor([0.5, 2.0, 1.25], dtype=torch.float64)
QUANTILES = [0.1, 0.7]


@contextlib.contextmanager
def taking(path):
    """Send small CPU tensors down the path of large ones, or down an accelerator's."""
    with contextlib.ExitStack() as stack:
        if path == "bitwise":
            stack.enter_context(mock.patch("lightning_ext.losses._masking._BITWISE_FROM", 0))
        if path == "accelerator":
            stack.enter_context(as_if_on_accelerator())
        yield


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def reals(shape):
    return 2 * normal(*shape), normal(*shape)


def positives(shape):
    return normal(*shape).exp(), normal(*shape).exp()


def chances(shape):
    return normal(*shape), 0.1 + 0.8 * normal(*shape).sigmoid()


def indices(shape):
    return normal(*shape, 3), torch.randint(3, shape)


def distributions(shape):
    return normal(*shape, 3), (0.5 * normal(*shape, 3)).softmax(-1)


def gaussians(shape):
    return torch.stack([normal(*shape), 0.5 + normal(*shape).exp()], -1), normal(*shape)


def log_ratio(input, target):
    """Undefined at zero, and so is its slope."""
    return (input.log() - target.log()).square()


def pinball(input, target):
    over, under = (input - target[:, None]).relu(), (target[:, None] - input).relu()
    return sum(q * under[:, i] + (1 - q) * over[:, i] for i, q in enumerate(QUANTILES)) / 2


def unreduced(fn, **options):
    return partial(fn, reduction="none", **options)


@dataclass
class Case:
    module: type
    function: Callable | None
    draw: Callable
    reference: Callable
    options: dict = field(default_factory=dict)
    shares: Callable = lambda target: torch.ones(len(target), dtype=torch.float64)

    def build(self, reduction="mean"):
        return self.module(**self.options, reduction=reduction)

    def expected(self, input, target, mask, weights, reduction):
        """Select with a boolean index first, so that the reference never meets the rest."""
        weights = torch.ones(mask.shape, dtype=torch.float64) if weights is None else weights
        if reduction == "sample_mean":
            rows = zip(*(t.split(1) for t in (input, target, mask, weights)), strict=True)
            means = [self.expected(*row, "mean") for row in rows if row[2].any()]
            return torch.stack(means).mean()
        values = self.reference(input[mask], target[mask]) * weights[mask]
        if reduction == "none":
            return values.new_zeros(mask.shape).masked_scatter(mask, values)
        divisor = (self.shares(target[mask]) * weights[mask]).sum() if reduction == "mean" else 1
        return values.sum() / divisor


_entropy = partial(Case, losses.MaskedCrossEntropyLoss, losses.masked_cross_entropy)
_smoothed = {"weight": CLASS_WEIGHT, "label_smoothing": 0.2}
_positive = {"pos_weight": torch.tensor(2.5, dtype=torch.float64)}
_smooth_l1 = nn.SmoothL1Loss(reduction="none", beta=0.5)

CASES = {
    "mse": Case(losses.MaskedMSELoss, losses.masked_mse_loss, reals, unreduced(F.mse_loss)),
    "l1": Case(losses.MaskedL1Loss, losses.masked_l1_loss, reals, unreduced(F.l1_loss)),
    "huber": Case(
        losses.MaskedHuberLoss,
        losses.masked_huber_loss,
        reals,
        unreduced(F.huber_loss, delta=1.5),
        {"delta": 1.5},
    ),
    "binary": Case(
        losses.MaskedBCEWithLogitsLoss,
        losses.masked_binary_cross_entropy_with_logits,
        chances,
        unreduced(F.binary_cross_entropy_with_logits, **_positive),
        _positive,
    ),
    "indices": _entropy(indices, unreduced(F.cross_entropy)),
    "weighted_indices": _entropy(
        indices, unreduced(F.cross_entropy, **_smoothed), _smoothed, lambda t: CLASS_WEIGHT[t]
    ),
    "distributions": _entropy(distributions, unreduced(F.cross_entropy, **_smoothed), _smoothed),
    "gaussian": Case(
        losses.MaskedGaussianNLLLoss,
        losses.masked_gaussian_nll_loss,
        gaussians,
        lambda x, t: F.gaussian_nll_loss(x[:, 0], t, x[:, 1], full=True, reduction="none"),
        {"full": True},
    ),
    "quantile": Case(
        losses.MaskedQuantileLoss,
        losses.masked_quantile_loss,
        lambda shape: (normal(*shape, 2), normal(*shape)),
        pinball,
        {"quantiles": QUANTILES},
    ),
    "singular_function": Case(losses.MaskedLoss, None, positives, log_ratio, {"fn": log_ratio}),
    "torch_module": Case(losses.MaskedLoss, None, reals, _smooth_l1, {"fn": _smooth_l1}),
}
every_loss = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def some_mask(shape, share=0.6):
    """A random mask that keeps at least its last element."""
    mask = torch.rand(shape) < share
    mask.view(-1)[-1] = True
    return mask


def spoil(tensor, mask):
    """Return a copy with the worst values under the mask, as a leaf if it can have a gradient."""
    floating = tensor.is_floating_point()
    junk = [math.nan, math.inf, -math.inf, 0, -3e38] if floating else [-7, 3, 10**12]
    junk = torch.tensor(junk, dtype=tensor.dtype)[torch.randint(len(junk), tensor.shape)]
    mask = mask.reshape(mask.shape + (1,) * (tensor.ndim - mask.ndim))
    return tensor.where(mask, junk).requires_grad_(floating)


def spoiled_batch(case, shape=SHAPE, dtype=torch.float64):
    mask = some_mask(shape)
    tensors = [t.to(dtype) if t.is_floating_point() else t for t in case.draw(shape)]
    return (*(spoil(t, mask) for t in tensors), mask)


def gradients(loss, *tensors):
    """Differentiate with an uneven upstream gradient, which a missed factor would not survive."""
    upstream = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    return torch.autograd.grad(loss, [t for t in tensors if t.requires_grad], upstream)


assert_exact = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-12)
