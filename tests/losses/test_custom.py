"""`MaskedLoss` protects a function that was written with no mask in mind."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_ext._utils.errors import InputError
from lightning_ext.losses import MaskedLoss
from tests.losses.cases import (
    SHAPE,
    assert_exact,
    gradients,
    log_ratio,
    normal,
    positives,
    some_mask,
    spoil,
)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))

    def forward(self, input, target):
        return self.scale * log_ratio(input, target)


@pytest.mark.parametrize("as_closure", [False, True])
@pytest.mark.parametrize("mask_dims", [1, 3])
def test_the_parameters_of_a_singular_loss_get_true_gradients(path, as_closure, mask_dims):
    fn, mask = Scaled(), some_mask(SHAPE[:mask_dims])
    mask.view(-1)[0] = False
    input, target = (spoil(tensor, mask) for tensor in positives(SHAPE))
    loss = MaskedLoss((lambda *pair: fn(*pair)) if as_closure else fn)(input, target, mask)
    expected = fn(input[mask], target[mask]).mean()
    assert_exact(gradients(loss, input, fn.scale), gradients(expected, input, fn.scale))


def test_an_all_masked_batch_gives_those_parameters_zero(path):
    loss, mask = MaskedLoss(Scaled()), torch.zeros(SHAPE, dtype=torch.bool)
    loss(*(spoil(tensor, mask) for tensor in positives(SHAPE)), mask).backward()
    assert [parameter.grad.item() for parameter in loss.parameters()] == [0]


def test_a_function_that_refuses_bad_values_never_meets_them(path):
    mask = some_mask(SHAPE)
    input, target = (spoil(normal(*SHAPE).sigmoid(), mask) for _ in range(2))
    loss = MaskedLoss(nn.BCELoss(reduction="none"))(input, target, mask)
    assert_exact(loss, F.binary_cross_entropy(input[mask], target[mask]))


def test_integer_targets_stay_integers(path):
    costs, mask = normal(3), some_mask(SHAPE)
    input, target = normal(*SHAPE), spoil(torch.randint(3, SHAPE), mask)
    loss = MaskedLoss(lambda input, target: input * costs[target])(input, target, mask)
    assert_exact(loss, (input[mask] * costs[target[mask]]).mean())


def test_a_function_that_reduces_is_refused():
    with pytest.raises(InputError, match=r"fn returned shape \(\).*\(2, 3\).*reduction='none'"):
        MaskedLoss(nn.L1Loss())(normal(2, 3), normal(2, 3))


@pytest.mark.parametrize("fn", [nn.L1Loss, "l1"])
def test_what_cannot_be_called_on_tensors_is_refused(fn):
    with pytest.raises(InputError, match="must be a function or an instance"):
        MaskedLoss(fn)
