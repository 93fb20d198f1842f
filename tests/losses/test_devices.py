"""Off the CPU, a loss never waits for its device, mixes devices, or needs float64."""

import torch

from tests.losses.cases import REDUCTIONS, SHAPE, every_loss, spoiled_batch, taking
from tests.support.devices import StrictDevice, host_reads


def use_in_every_way(case, input, target, mask, modules):
    weights = torch.ones(SHAPE, device=input.device)
    results = [case.function(input, target, mask, **case.options)] if case.function else []
    for loss in modules:
        loss.check(target, mask)
        loss.counted(input, target, mask)
        results += [loss(input, target), loss(input, target, mask.float(), weights=weights)]
    results.append(modules[0].terms(input, target, mask).mean())
    total = sum(result.sum() for result in results)
    return torch.autograd.grad(total, input)[0]


def on_device(case, device, dtype):
    """Return a clean batch and a module for each reduction."""
    mask = spoiled_batch(case)[2]
    input, target = (t.to(dtype) if t.is_floating_point() else t for t in case.draw(SHAPE))
    modules = [case.build(reduction).float().to(device) for reduction in REDUCTIONS]
    return input.to(device).requires_grad_(), target.to(device), mask.to(device), modules


@every_loss
def test_the_accelerator_path_reads_nothing_on_the_host(case):
    arguments = on_device(case, "cpu", torch.float32)
    with taking("accelerator"), host_reads() as reads:
        gradient = use_in_every_way(case, *arguments)
    assert reads == []
    torch.testing.assert_close(gradient, use_in_every_way(case, *arguments))


@every_loss
def test_everything_stays_on_the_device_and_in_float32(case):
    arguments = on_device(case, "meta", torch.float16)
    with StrictDevice():
        assert use_in_every_way(case, *arguments).is_meta
