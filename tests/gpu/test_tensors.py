"""Losses and histograms of tensors on the device equal the CPU's."""

import pytest
import torch
from torch.nn import functional as F

from lightning_ext.losses import MaskedCTCLoss, masked_linear_cross_entropy
from lightning_ext.stats import histogram, histograms
from tests.losses.cases import every_loss, spoiled_batch
from tests.stats.cases import AWKWARD, assert_describes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse:UserWarning")]

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def with_gradient(loss, input, *rest):
    input = input.detach().requires_grad_()
    value = loss(input, *rest)
    return value, torch.autograd.grad(value, input)[0]


def assert_close(found, expected, tolerance=None):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


@every_loss
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_loss_and_its_gradient_match_without_a_wait(case, dtype, gpu):
    input, target, mask = spoiled_batch(case, dtype=torch.float32)
    batch, loss = (input.detach().to(dtype), target.detach(), mask), case.build().float()
    expected = with_gradient(loss, *batch)
    loss, batch = loss.to(gpu.device), [part.to(gpu.device) for part in batch]
    with gpu.counting_waits() as waits:
        found = with_gradient(loss, *batch)
    assert waits() == 0
    assert_close(found, expected)


def test_ctc_matches(gpu):
    batch = torch.randn(2, 6, 4), torch.tensor([[1, 2], [3, -100]])
    found = with_gradient(MaskedCTCLoss(), *(part.to(gpu.device) for part in batch))
    assert_close(found, with_gradient(MaskedCTCLoss(), *batch), 1e-4)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_the_fused_head_matches(dtype, gpu):
    if dtype and not gpu.is_real:
        pytest.skip("needs a real device")
    batch = torch.randn(30, 4), torch.randn(3, 4), torch.randint(3, (30,)), torch.rand(30) < 0.6
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        found = with_gradient(masked_linear_cross_entropy, *(t.to(gpu.device) for t in batch))
    expected = with_gradient(lambda x, w, y, keep: F.cross_entropy(x[keep] @ w.T, y[keep]), *batch)
    assert_close(found, expected, 5e-2 if dtype else 1e-4)


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tensors_are_counted_exactly(case, gpu):
    tensor = AWKWARD[case]()
    if not gpu.is_real and (tensor.dtype == torch.float64 or tensor.layout != torch.strided):
        pytest.skip("needs a real device")
    assert_describes(histogram(tensor.to(gpu.device)), tensor)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_large_tensors_are_counted_exactly(dtype, gpu):
    tensor = torch.randn(2**24 + 5 if gpu.is_real else 10_005).to(dtype)
    assert_describes(histogram(tensor.to(gpu.device)), tensor)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.bool], ids=str)
def test_masked_values_are_left_out(dtype, gpu):
    tensor, mask = (torch.randn(5, 300) * 9).to(dtype), torch.tensor([1, 0, 1, 1, 0]).bool()
    assert_describes(histogram(tensor.to(gpu.device), mask=mask.to(gpu.device)), tensor[mask])


def test_any_number_of_finite_tensors_take_three_waits(gpu):
    tensors = {str(size): torch.randn(size).to(gpu.device) for size in range(1, 600, 20)}
    with gpu.counting_waits() as waits:
        histograms(tensors)
    assert waits() == 3
