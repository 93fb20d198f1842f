"""Count what histograms ask of an accelerator. It needs none, and says nothing about time."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from lightning_ext.stats import histograms
from tests.support.devices import Work

LLAMA_7B = [(32000, 4096)] * 2 + [(4096, 4096)] * 128 + [(11008, 4096)] * 96 + [(4096,)] * 65


def resnet50_shapes(width):
    """Yield the shapes of ResNet-50's 161 parameters, whose real ``width`` is 64."""

    def convolution(outputs, inputs, kernel):
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    yield from convolution(width, 3, 7)
    inputs = width
    for stage, blocks in enumerate([3, 4, 6, 3]):
        inner = width << stage
        yield from convolution(4 * inner, inputs, 1)
        for _ in range(blocks):
            yield from convolution(inner, inputs, 1) + convolution(inner, inner, 3)
            yield from convolution(4 * inner, inner, 1)
            inputs = 4 * inner
    yield from [(1000, inputs), (1000,)]


def main():
    print("| Histograms of | Operations | Bytes moved a value | Temporary memory |")
    print("|---|---|---|---|")
    for name, shapes, dtype in [
        ("ResNet-50 in float32", resnet50_shapes(64), torch.float32),
        ("A 7B Transformer in bfloat16", LLAMA_7B, torch.bfloat16),
    ]:
        tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
        with Work() as work:
            histograms({str(index): tensor for index, tensor in enumerate(tensors)})
        moved = work.traffic / sum(tensor.numel() for tensor in tensors)
        print(f"| {name} | {work.operations:,} | {moved:.0f} | {work.peak >> 20} MiB |")


if __name__ == "__main__":
    main()
