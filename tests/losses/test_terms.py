"""Totals and counts add up exactly, whatever the size, the precision or the mask."""

import dataclasses

import pytest
import torch

from lightning_ext import losses
from lightning_ext._utils.errors import InputError
from lightning_ext.losses import LossTerms
from tests.losses.cases import (
    REDUCTIONS,
    SHAPE,
    assert_exact,
    every_loss,
    gradients,
    spoil,
    spoiled_batch,
)

means = pytest.mark.parametrize("reduction", ["mean", "sample_mean"])


@every_loss
@means
def test_terms_of_uneven_parts_add_up_to_the_whole_batch(case, reduction):
    input, target, mask = spoiled_batch(case)
    mask[1] = False
    loss, weights = case.build(reduction), torch.rand(SHAPE, dtype=torch.float64)
    first, empty, last = (
        loss.terms(input[rows], target[rows], mask[rows], weights=weights[rows])
        for rows in (slice(0, 1), slice(1, 2), slice(2, None))
    )
    assert (empty.total.item(), empty.count.item()) == (0, 0)
    expected = case.expected(input, target, mask, weights, reduction)
    assert_exact((first + empty + last).mean(), expected)


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_with_nothing_to_count_gives_an_attached_zero(case, path, reduction, rows):
    mask = torch.zeros(rows, 2, dtype=torch.bool)
    input, target = (spoil(tensor, mask) for tensor in case.draw(mask.shape))
    loss = case.build(reduction)(input, target, mask)
    assert not loss.any()
    assert not gradients(loss, input)[0].any()


def test_labels_of_no_weight_give_zero_even_when_smoothed():
    input = torch.randn(3, 2, requires_grad=True)
    target = torch.zeros(3, dtype=torch.long)
    loss = losses.masked_cross_entropy(input, target, weight=[0.0, 1.0], label_smoothing=0.1)
    assert loss == 0
    assert not gradients(loss, input)[0].any()


def test_a_count_below_one_is_not_rounded_up():
    loss = losses.masked_l1_loss(torch.ones(2), torch.zeros(2), weights=torch.full((2,), 1e-3))
    assert loss == 1


def test_counts_are_elements_summed_weights_or_rows():
    input, target = torch.zeros(3, 2, 4), torch.tensor([[0, 1], [2, 2], [3, 3]])
    mask = torch.tensor([[1, 1], [0, 0], [1, 0]])
    entropy = losses.MaskedCrossEntropyLoss
    assert losses.MaskedMSELoss().terms(input, input, mask).count == 12
    assert entropy().terms(input, target, mask).count == 3
    assert entropy([1.0, 2.0, 4.0, 8.0]).terms(input, target, mask).count == 11
    assert entropy(reduction="sample_mean").terms(input, target, mask).count == 2


def test_counts_stay_exact_where_float32_cannot_hold_them():
    size = 2**24 + 1
    zeros = torch.zeros(()).expand(size)
    terms = losses.MaskedL1Loss().terms(zeros, zeros, torch.ones(size, dtype=torch.bool))
    assert terms.count.item() == size
    assert (terms + terms + terms).count.item() == 3 * size


@means
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weighted", [False, True])
def test_half_precision_is_squared_and_summed_in_float32(path, reduction, dtype, weighted):
    input = torch.full((2, 100_000), 300, dtype=dtype, requires_grad=True)
    ones = torch.ones_like(input)
    loss = losses.masked_mse_loss(
        input, 0 * ones, ones, weights=ones if weighted else None, reduction=reduction
    )
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(90_000, rel=1e-5)
    torch.testing.assert_close(gradients(loss, input)[0], ones * (0.5 * 600 / 200_000))


@every_loss
def test_autocast_does_not_narrow_a_loss(case):
    input, target, mask = spoiled_batch(case, dtype=torch.float32)
    input = input.bfloat16()
    with torch.autocast("cpu"):
        loss = case.build()(input, target, mask)
    torch.testing.assert_close(loss, case.build()(input.float(), target, mask))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_only_means_have_terms(reduction):
    with pytest.raises(InputError, match=f"reduction is '{reduction}'.*'mean' or 'sample_mean'"):
        losses.MaskedL1Loss(reduction=reduction).terms(torch.ones(1), torch.ones(1))


def test_a_count_may_be_a_plain_number():
    terms = LossTerms(torch.tensor(6.0), 4)
    assert (terms.count.dtype, terms.mean().item()) == (torch.int64, 1.5)


def test_terms_are_frozen_and_detach():
    terms = LossTerms(torch.tensor(6.0, requires_grad=True), torch.tensor(4))
    assert terms.mean().requires_grad
    assert not terms.detach().mean().requires_grad
    assert terms.detach().mean() == 1.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        terms.count = 1
