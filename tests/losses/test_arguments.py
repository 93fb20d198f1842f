"""Arguments are left as they came, and bad ones are named."""

import inspect
import math

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser

from lightning_ext import losses
from lightning_ext._utils.errors import InputError
from tests.losses.cases import (
    CASES,
    REDUCTIONS,
    SHAPE,
    assert_exact,
    every_loss,
    gradients,
    some_mask,
    spoiled_batch,
)

X, LOGITS, LABELS = torch.zeros(4, 5), torch.zeros(4, 5, 6), torch.zeros(4, 5, dtype=torch.long)


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_arguments_are_never_modified(case, path, reduction):
    arguments = (*spoiled_batch(case), torch.rand(SHAPE, dtype=torch.float64))
    before = [tensor.detach().clone() for tensor in arguments]
    loss = case.build(reduction)(*arguments[:3], weights=arguments[3])
    loss *= 2  # and the result is the caller's to change
    upstream = torch.ones_like(loss)
    loss.backward(upstream)
    torch.testing.assert_close(list(arguments), before, rtol=0, atol=0, equal_nan=True)
    assert upstream.all()


@every_loss
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 1),
        lambda t: t[1:, ::2],
        lambda t: t[:, -1:].squeeze(1),
        lambda t: t[-1:].expand(3, *t.shape[1:]),
    ],
    ids=["transposed", "strided", "squeezed", "expanded"],
)
def test_views_work(case, path, view):
    batch = spoiled_batch(case)
    views = [view(tensor) for tensor in batch]
    loss, expected = case.build()(*views), case.expected(*views, None, "mean")
    assert_exact(loss, expected)
    found = torch.autograd.grad(loss, batch[0], retain_graph=True)
    assert_exact(found, torch.autograd.grad(expected, batch[0]))


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "sample_mean"])
def test_a_single_element_needs_no_batch(case, path, reduction):
    input, target = case.draw((1,))
    loss = case.build(reduction)
    assert_exact(loss(input[0], target[0], torch.tensor(True)), loss(input, target))


@every_loss
def test_a_column_of_targets_is_not_broadcast(case):
    input, target = case.draw((4,))
    with pytest.raises(InputError, match=r"target has shape \(4, 1") as error:
        case.build()(input, target.unsqueeze(1))
    assert str(tuple(input.shape)) in str(error.value)


@every_loss
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float64])
def test_a_mask_of_zeros_and_ones_may_have_any_dtype(case, dtype):
    input, target, mask = spoiled_batch(case)
    assert case.build()(input, target, mask.to(dtype)) == case.build()(input, target, mask)


@every_loss
@pytest.mark.parametrize("stray", [0.5, 2.0, -1.0, math.nan])
def test_any_other_mask_value_is_refused(case, stray):
    input, target = case.draw(SHAPE)
    mask = torch.ones(SHAPE)
    mask[1, 2, 0] = stray
    with pytest.raises(InputError, match=f"mask holds {stray}"):
        case.build()(input, target, mask)
    with pytest.raises(InputError, match=f"mask holds {stray}"):
        case.build().check(target, mask)


@every_loss
def test_a_mask_lines_up_with_the_leading_dimensions(case):
    input, target = case.draw(SHAPE)
    mask = some_mask(SHAPE[:2])
    assert torch.equal(case.build().counted(input, target, mask), mask[..., None].expand(SHAPE))
    with pytest.raises(InputError, match=r"mask has shape \(4, 3\).*shape \(4, 5, 3\)"):
        case.build()(input, target, torch.ones(4, 3))


@every_loss
def test_check_passes_whatever_is_masked(case):
    _, target, mask = spoiled_batch(case)
    assert case.build().check(target, mask) is None


REFUSED = {
    r"label 6.*from 0 to 5": lambda: losses.masked_cross_entropy(LOGITS, LABELS + 6),
    r"label -1.*ignore_index=-1": lambda: losses.masked_cross_entropy(LOGITS, LABELS - 1),
    r"label -100": lambda: losses.masked_cross_entropy(LOGITS, LABELS - 100, ignore_index=0),
    r"label -2.*at least 0": lambda: losses.MaskedCrossEntropyLoss().check(LABELS - 2),
    r"label 7.*to 5": lambda: losses.MaskedCrossEntropyLoss().check(LABELS + 7, num_classes=6),
    r"target has dtype torch.float32.*integers": lambda: losses.masked_cross_entropy(LOGITS, X),
    r"Classes are the last": lambda: losses.masked_cross_entropy(LOGITS.transpose(1, 2), LABELS),
    r"target holds 2.0.*0 to 1": lambda: losses.masked_cross_entropy(LOGITS, LOGITS + 2),
    r"target holds 3.0": lambda: losses.MaskedCrossEntropyLoss().check(LOGITS + 3),
    r"weight has shape \(2,\).*6 classes": lambda: losses.masked_cross_entropy(
        LOGITS, LABELS, weight=[1.0, 2.0]
    ),
    r"weight is \[1, -1\]": lambda: losses.MaskedCrossEntropyLoss([1, -1]),
    r"weight holds -1.0": lambda: losses.masked_cross_entropy(LOGITS, LABELS, weight=[-1.0] * 6),
    r"label_smoothing is 2": lambda: losses.MaskedCrossEntropyLoss(label_smoothing=2),
    r"target holds -1.0": lambda: losses.masked_binary_cross_entropy_with_logits(X, X - 1),
    r"target holds -100": lambda: losses.MaskedBCEWithLogitsLoss().check(LABELS - 100),
    r"pos_weight has shape \(4,\).*5 classes": lambda: losses.MaskedBCEWithLogitsLoss(
        pos_weight=torch.ones(4)
    )(X, X),
    r"input has dtype torch.int64": lambda: losses.masked_mse_loss(LABELS, X),
    r"weights has shape \(5,\).*\(4, 5\)": lambda: losses.masked_l1_loss(X, X, weights=X[0]),
    r"weights holds -1.0": lambda: losses.masked_l1_loss(X, X, weights=X - 1),
    r"reduction is 'avg'": lambda: losses.masked_l1_loss(X, X, reduction="avg"),
    r"reduction is 'batchmean'": lambda: losses.MaskedMSELoss(reduction="batchmean"),
    r"delta is 0": lambda: losses.MaskedHuberLoss(0),
    r"delta is -1": lambda: losses.masked_huber_loss(X, X, delta=-1),
    r"eps is 0": lambda: losses.MaskedGaussianNLLLoss(eps=0),
    r"variance -1.0.*softplus": lambda: losses.masked_gaussian_nll_loss(LOGITS[..., :2] - 1, X),
    r"must have shape \(4, 5, 2\)": lambda: losses.masked_gaussian_nll_loss(X, X),
    r"must have shape \(4, 5, 3\)": lambda: losses.masked_quantile_loss(LOGITS, X),
    r"quantiles is \[10, 90\]": lambda: losses.MaskedQuantileLoss([10, 90]),
    r"quantiles is 0.5": lambda: losses.MaskedQuantileLoss(0.5),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_error_names_the_argument_what_came_and_what_was_expected(message):
    with pytest.raises(InputError, match=message):
        REFUSED[message]()


@every_loss
def test_a_module_can_be_rebuilt_from_its_attributes(case):
    loss, batch = case.build("sample_mean"), spoiled_batch(case)
    arguments = {name: getattr(loss, name) for name in inspect.signature(case.module).parameters}
    assert case.module(**arguments)(*batch) == loss(*batch)


def test_class_weights_from_numpy_move_with_the_module_in_float32():
    loss = losses.MaskedCrossEntropyLoss(np.array([1.0, 2.0])).to("meta")
    assert (loss.weight.device.type, loss.weight.dtype) == ("meta", torch.float32)


YAML = {
    "huber": "MaskedHuberLoss, init_args: {delta: 1.5}",
    "binary": "MaskedBCEWithLogitsLoss, init_args: {pos_weight: 2.5}",
    "weighted_indices": "MaskedCrossEntropyLoss, "
    "init_args: {weight: [0.5, 2, 1.25], label_smoothing: 0.2}",
    "gaussian": "MaskedGaussianNLLLoss, init_args: {full: true}",
    "quantile": "MaskedQuantileLoss, init_args: {quantiles: [0.1, 0.7]}",
    "singular_function": "MaskedLoss, init_args: {fn: tests.losses.cases.log_ratio}",
    "torch_module": "MaskedLoss, init_args: "
    "{fn: {class_path: torch.nn.SmoothL1Loss, init_args: {reduction: none, beta: 0.5}}}",
}


@pytest.mark.filterwarnings("ignore:(?s).*(instantiate_classes|JsonargparseDeprecationWarning)")
@pytest.mark.parametrize("name", YAML)
def test_a_loss_can_be_written_in_yaml(name):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--loss", type=losses.MaskedLossBase)
    config = parser.parse_string(f"loss: {{class_path: lightning_ext.losses.{YAML[name]}}}")
    loss = parser.instantiate_classes(parser.parse_string(parser.dump(config))).loss
    batch = spoiled_batch(CASES[name])
    found, expected = loss(*batch), CASES[name].build()(*batch)
    assert_exact((found, gradients(found, batch[0])), (expected, gradients(expected, batch[0])))
