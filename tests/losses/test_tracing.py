"""The losses compile, export and go through `torch.func`, and still do not leak."""

import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from lightning_ext import losses
from tests.losses.cases import CASES, SHAPE, assert_exact, every_loss, gradients, spoiled_batch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_loss
def test_a_loss_compiles_to_one_graph(case):
    def several(input, target, mask, weights):
        terms = mean.terms(input, target, mask)
        return (terms + terms).mean() + by_row(input, target, mask.float(), weights=weights)

    mean, by_row = case.build(), case.build("sample_mean")
    batch = (*spoiled_batch(case), torch.rand(SHAPE))
    loss, expected = (
        torch.compile(several, fullgraph=True, backend="aot_eager")(*batch),
        several(*batch),
    )
    assert_exact(loss, expected)
    assert_exact(gradients(loss, batch[0]), gradients(expected, batch[0]))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.function])
def test_a_function_compiles_with_no_mask(name):
    case = CASES[name]
    listed = {k: v.tolist() if torch.is_tensor(v) else v for k, v in case.options.items()}
    batch = case.draw(SHAPE)
    compiled = torch.compile(case.function, fullgraph=True, backend="eager")
    assert_exact(compiled(*batch, **listed), case.build()(*batch))


@pytest.mark.parametrize("name", ["huber", "weighted_indices", "singular_function"])
def test_new_masks_and_sizes_need_no_new_graph(name):
    case, counter = CASES[name], CompileCounter()
    compiled = torch.compile(case.build(), fullgraph=True, dynamic=True, backend=counter)
    for shape in [(4, 5), (6, 7), (100, 101)]:
        batch = spoiled_batch(case, shape)
        assert_exact(compiled(*batch), case.build()(*batch))
    assert counter.frame_count == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_the_default_compiler_does_not_optimise_the_masking_away():
    input, target, mask = spoiled_batch(CASES["huber"])
    loss = torch.compile(losses.masked_huber_loss, fullgraph=True)(input, target, mask, delta=1.5)
    expected = CASES["huber"].expected(input, target, mask, None, "mean")
    assert_exact((loss, gradients(loss, input)), (expected, gradients(expected, input)))


@every_loss
def test_an_exported_loss_serves_other_masks(case):
    example, other = (tuple(t.detach() for t in spoiled_batch(case)) for _ in range(2))
    exported = torch.export.export(case.build(), example).module()
    assert_exact(exported(*other), case.expected(*other, None, "mean"))


@every_loss
def test_per_sample_gradients_work(case, path):
    input, target, mask = spoiled_batch(case)
    loss = case.build("sum")
    found = torch.func.vmap(torch.func.grad(loss))(input.detach(), target.detach(), mask)
    assert_exact(found, torch.autograd.grad(loss(input, target, mask), input)[0])
