"""Recurrent layers as ONNX's own LSTM and GRU, since torch unrolls them to one fixed length."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ext.encoders import RNNEncoder

# For each of ONNX's gates, its place among torch's. The keys are the numbers of gates.
_GATE_ORDER = {4: (0, 3, 1, 2), 3: (1, 0, 2)}


@contextmanager
def with_onnx_recurrence(model: nn.Module) -> Iterator[dict[Any, Callable[..., Any]]]:
    """Make each `RNNEncoder` trace as one operator a layer. Yield that operator's translation."""
    with ExitStack() as stack:
        for encoder in [each for each in model.modules() if isinstance(each, RNNEncoder)]:
            layers = [_onnx_weights(encoder.rnn, layer) for layer in range(encoder.rnn.num_layers)]
            vars(encoder)["_run"] = partial(_run, layers)
            stack.callback(vars(encoder).pop, "_run")
        yield {_operator(): _translate}


def _onnx_weights(rnn: nn.RNNBase, layer: int) -> list[Tensor]:
    """Return a layer's input weights, recurrent weights and biases, each by direction."""
    directions = 1 + rnn.bidirectional

    def reordered(weight: Tensor) -> Tensor:
        gates = weight.detach().split(rnn.hidden_size)
        return torch.cat([gates[at] for at in _GATE_ORDER[len(gates)]])

    own = rnn.all_weights[layer * directions : (layer + 1) * directions]
    inputs, states, *biases = (
        torch.stack([reordered(weight) for weight in kind]) for kind in zip(*own, strict=True)
    )
    return [inputs, states, torch.cat(biases, dim=1)]


def _run(layers: list[list[Tensor]], x: Tensor, steps: Tensor) -> Tensor:
    x, steps = x.transpose(0, 1), steps.int()
    for inputs, states, biases in layers:
        _, rows, width = states.shape
        by_direction = _operator()(x, inputs, states, biases, steps, width, rows == 4 * width)
        x = torch.cat(by_direction.unbind(1), dim=2)
    return x.transpose(0, 1)


@cache
def _operator() -> Any:
    """Register an operator that has a shape and no kernel: it is only ever traced."""
    torch.library.define(
        "lightning_ext::recurrent",
        "(Tensor x, Tensor inputs, Tensor states, Tensor biases, Tensor steps, int width, "
        "bool is_lstm) -> Tensor",
    )

    def shape(x: Tensor, inputs: Tensor, states: Tensor, *_: object) -> Tensor:
        return x.new_empty(x.shape[0], inputs.shape[0], x.shape[1], states.shape[2])

    torch.library.register_fake("lightning_ext::recurrent", shape)
    return torch.ops.lightning_ext.recurrent.default


def _translate(
    x: Any, inputs: Any, states: Any, biases: Any, steps: Any, width: int, is_lstm: bool
) -> Any:
    from onnxscript import opset18

    direction = "bidirectional" if inputs.shape[0] == 2 else "forward"
    cell: Any = opset18.LSTM if is_lstm else partial(opset18.GRU, linear_before_reset=1)
    return cell(x, inputs, states, biases, steps, direction=direction, hidden_size=width)[0]
