"""The fused head equals a linear layer and torch's cross-entropy on the selected positions."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ext._utils.errors import InputError
from lightning_ext.losses import _linear, masked_linear_cross_entropy
from tests.losses.cases import (
    CASES,
    REDUCTIONS,
    assert_exact,
    gradients,
    normal,
    some_mask,
    spoil,
    taking,
)
from tests.support.devices import StrictDevice, host_reads


@pytest.fixture(params=["torch", "fallback"])
def engine(request, monkeypatch):
    """Use small chunks, with torch's chunked operation and as if there were none."""
    if request.param == "torch" and not _linear._TORCH_CHUNKS:
        pytest.skip("this torch has no chunked linear cross-entropy")
    monkeypatch.setattr(_linear, "_TORCH_CHUNKS", request.param == "torch")
    monkeypatch.setattr(_linear, "_FEWEST_ROWS", 1)


def batch(shape=(5, 6), classes=3, dtype=torch.float64):
    mask = some_mask(shape)
    input, target = (
        spoil(normal(*shape, 4).to(dtype), mask),
        spoil(torch.randint(classes, shape), mask),
    )
    matrix, bias = (normal(classes, *rest).to(dtype).requires_grad_() for rest in [(4,), ()])
    return input, matrix, bias, target, mask


def fused(input, matrix, bias, target, mask, **options):
    return masked_linear_cross_entropy(input, matrix, target, mask, linear_bias=bias, **options)


def plain(input, matrix, bias, target, mask, **options):
    return F.cross_entropy(F.linear(input[mask], matrix, bias), target[mask], **options)


def assert_same(loss, expected, *leaves):
    assert_exact((loss, gradients(loss, *leaves)), (expected, gradients(expected, *leaves)))


@pytest.mark.parametrize("name", ["indices", "weighted_indices"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_nothing_under_the_mask_reaches_the_head(engine, name, reduction, weighted):
    input, matrix, bias, target, mask = arguments = batch()
    case, weights = CASES[name], normal(*mask.shape).exp() if weighted else None
    loss = fused(*arguments, weights=weights, reduction=reduction, **case.options)
    logits = F.linear(input.where(mask[..., None], 0), matrix, bias)
    assert_same(loss, case.expected(logits, target, mask, weights, reduction), *arguments)


def test_class_weights_and_ignore_index_need_no_mask_bias_or_trained_head(engine):
    input, matrix, _, target, mask = batch()
    matrix, weight = matrix.detach(), normal(3).exp()
    loss = fused(input, matrix, None, target.where(mask, -1), None, weight=weight, ignore_index=-1)
    assert_same(loss, plain(input, matrix, None, target, mask, weight=weight), input)


def test_second_derivatives_and_second_backward_passes_work(engine):
    *leaves, target, mask = batch((2, 5))
    assert gradcheck(partial(fused, target=target, mask=mask), leaves)
    assert gradgradcheck(partial(fused, target=target, mask=mask), leaves)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_head_tied_to_the_embedding_gets_each_gradient_once(engine, create_graph):
    _, matrix, bias, target, mask = batch()
    ids = torch.randint(3, mask.shape)
    found, expected = (
        torch.autograd.grad(
            loss(matrix[ids].tanh(), matrix, bias, target, mask), matrix, create_graph=create_graph
        )
        for loss in (fused, plain)
    )
    assert_exact(found, expected)


def test_it_evaluates_in_inference_mode(engine):
    arguments = batch()
    with torch.inference_mode():
        assert_exact(fused(*arguments), plain(*arguments))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_an_all_masked_batch_gives_every_parameter_a_zero_gradient(engine, reduction):
    *arguments, mask = batch()
    loss = fused(*arguments, torch.zeros_like(mask), reduction=reduction)
    assert not loss.any()
    assert not any(gradient.any() for gradient in gradients(loss, *arguments))


def test_the_logits_are_never_held_together(engine):
    sizes, saved = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    def note(tensor):
        saved.append(tensor)
        return tensor

    arguments = batch((10, 10), classes=500)
    with Sizes(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fused(*arguments).backward()
    one_chunk = 4 * 500
    assert max(sizes) <= one_chunk
    assert sum({t.data_ptr(): t.numel() for t in saved}.values()) < 2 * one_chunk


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_sums_in_float32(autocast):
    dtype = torch.float32 if autocast else torch.float16
    input, matrix = torch.ones(300, 1, dtype=dtype), torch.tensor([[0], [300]], dtype=dtype)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = fused(input, matrix.requires_grad_(), None, torch.zeros(300).long(), None)
    assert loss == 300
    torch.testing.assert_close(
        gradients(loss, matrix)[0], matrix.new_tensor([[-0.5], [0.5]]), atol=1e-3, rtol=0
    )


def test_it_compiles_to_one_graph():
    torch.compiler.reset()
    arguments = batch()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*arguments), plain(*arguments), *arguments)


def test_it_exports():
    class Head(torch.nn.Module):
        def forward(self, *arguments):
            return fused(*arguments)

    example, other = (tuple(tensor.detach() for tensor in batch()) for _ in range(2))
    assert_exact(torch.export.export(Head(), example).module()(*other), plain(*other))


def test_torch_func_differentiates_it(engine):
    arguments = batch()
    expected = torch.autograd.grad(plain(*arguments), arguments[1])[0]
    assert_exact(torch.func.grad(fused, argnums=1)(*arguments), expected)


def test_selecting_the_rows_is_its_only_host_read(engine):
    arguments = batch()
    with taking("accelerator"), host_reads() as reads:
        fused(*arguments, weight=[1.0, 2.0, 3.0]).backward()
    assert reads == ["aten.nonzero.default"]


def test_everything_stays_on_the_device(engine):
    arguments = [tensor.to("meta") for tensor in batch(dtype=torch.float32)]
    with StrictDevice():
        loss = fused(*arguments, weight=[1.0, 2.0, 3.0])
        assert torch.autograd.grad(loss, arguments[1])[0].is_meta


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [
        (1, torch.zeros(4, 3), r"linear_weight has shape \(4, 3\).*\(5, 6, 4\)"),
        (2, torch.zeros(4), r"linear_bias has shape \(4,\).*\(3,\)"),
        (3, torch.zeros(5, 6, 3), r"target has shape \(5, 6, 3\).*indices of shape \(5, 6\)"),
        (3, torch.full((5, 6), 3), r"label 3.*from 0 to 2"),
        (4, torch.ones(6), r"mask has shape \(6,\).*\(5, 6\)"),
    ],
)
def test_bad_arguments_are_named(position, wrong, message):
    arguments = list(batch())
    arguments[position] = wrong
    with pytest.raises(InputError, match=message):
        fused(*arguments)
