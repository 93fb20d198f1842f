"""Time the masked losses, forward and backward, against what people write by hand."""

from functools import partial
from itertools import accumulate

import torch
from timing import median_seconds, options, print_row
from torch.nn import functional as F

from lightning_ext import losses


def step(loss, leaves, repeats=1):
    for _ in range(repeats):
        value = loss()
        gradients = torch.autograd.grad(value, leaves)
    return value, gradients


def compare(work, ours, peers, leaves, device, *, repeats=1, rounds=9):
    """Check that each peer gives our loss and gradients, then print a row for each."""
    loss, gradients = step(ours, leaves)
    for peer in peers.values():
        peer_loss, peer_gradients = step(peer, leaves)
        torch.testing.assert_close(loss, peer_loss, rtol=1e-4, atol=0)
        for found, expected in zip(gradients, peer_gradients, strict=True):
            assert (found - expected).norm() <= 1e-4 * expected.norm()
    jobs = {name: partial(step, fn, leaves, repeats) for name, fn in {"": ours, **peers}.items()}
    seconds = median_seconds(jobs, device, rounds)
    for name in peers:
        print_row(work, name, seconds[""] / repeats, seconds[name] / repeats)


def peak_mebibytes(job, device):
    """Return the most memory that torch held during the job, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    changes = [
        (event.start_ns(), event.nbytes())
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    return max(accumulate(size for _, size in sorted(changes))) / 2**20


def random_mask(shape, share, device):
    mask = torch.rand(shape, device=device) < share
    mask.view(-1)[0] = True
    return mask


def elementwise(shape, share, device, repeats):
    input = torch.randn(shape, device=device, requires_grad=True)
    target, mask = torch.randn(shape, device=device), random_mask(shape, share, device)

    def multiply(fn, mask):
        return (fn(input, target, reduction="none") * mask).sum() / mask.sum()

    for name, ours, fn in [
        ("Masked Huber", losses.masked_huber_loss, F.huber_loss),
        ("Masked MSE", losses.masked_mse_loss, F.mse_loss),
        ("MaskedLoss(Huber)", losses.MaskedLoss(torch.nn.HuberLoss("none")), F.huber_loss),
    ]:
        peers = {
            "multiply by the mask": partial(multiply, fn, mask),
            "multiply by a mask that is already float": partial(multiply, fn, mask.float()),
        }
        work = f"{name}, {shape[0]} x {shape[1]}, {share:.0%} valid"
        compare(work, partial(ours, input, target, mask), peers, [input], device, repeats=repeats)


def small_cross_entropy(device, repeats):
    input = torch.randn(32, 6, device=device, requires_grad=True)
    target, loss = torch.randint(6, (32,), device=device), losses.MaskedCrossEntropyLoss()
    peers = {"`F.cross_entropy`, with no count": partial(F.cross_entropy, input, target)}

    def ours():
        return loss.terms(input, target).mean()

    compare("Cross-entropy terms, 32 x 6", ours, peers, [input], device, repeats=repeats)


def linear_head(rows, width, classes, share, device):
    head = torch.nn.Linear(width, classes, device=device)
    input = torch.randn(rows, width, device=device, requires_grad=True)
    target = torch.randint(classes, (rows,), device=device)
    target = target.where(random_mask((rows,), share, device), -100)
    leaves = [input, *head.parameters()]

    def ours():
        return losses.masked_linear_cross_entropy(input, head.weight, target, linear_bias=head.bias)

    def peer():
        return F.cross_entropy(head(input), target)

    work = f"Linear head and cross-entropy, {rows} x {width} -> {classes}, {share:.0%} valid"
    name = "project everything, `ignore_index`"
    compare(work, ours, {name: peer}, leaves, device, rounds=5)
    if device.type in ("cpu", "cuda"):  # the profiler sees no other device's memory
        small, large = (peak_mebibytes(partial(step, fn, leaves), device) for fn in (ours, peer))
        sizes = f"{small:.3g} MiB | {large:.3g} MiB | {large / small:.2f}x"
        print(f"| {work}: peak memory | {name} | {sizes} |", flush=True)


def main():
    arguments = options(__doc__)
    device, quick = arguments.device, arguments.quick
    repeats = 1 if quick else 200
    for share in (0.1, 0.5, 0.9):
        elementwise((128, 100) if quick else (4096, 1000), share, device, repeats=1)
    elementwise((42, 50), 0.5, device, repeats)
    small_cross_entropy(device, repeats)
    for share in (0.1, 0.5):
        linear_head(*((512, 16, 100) if quick else (4096, 256, 8000)), share, device)


if __name__ == "__main__":
    main()
