"""Two ways to run a recurrent network over right-padded rows, with the same result.

Both take finite ``[batch, time, width]`` and lengths of at least 1 that are on the host.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_ext._core import send

_MAX_GROUPS = 4
# What a further group costs, in units of one padded position.
_ROWS_PER_STEP = 2  # each time step costs as much as this many more rows
_WEIGHTS_PER_CALL = 8_000_000  # and each call, as much as one position with this many weights
_POSITIONS_PER_CALL = 40  # plus laying the weights out for the kernel


def run_packed(rnn: nn.RNNBase, x: Tensor, lengths: Tensor) -> Tensor:
    """Run on a packed sequence. Sorting here, not in torch, saves reading the order back."""
    lengths, order = lengths.sort(descending=True)
    order, restore = send(torch.stack([order, order.argsort()]), x.device)
    packed = pack_padded_sequence(x.index_select(0, order), lengths, batch_first=True)
    features, _ = pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=x.shape[1])
    return features.index_select(0, restore)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_grouped(rnn: nn.RNNBase, x: Tensor, lengths: Tensor) -> Tensor:
    """Run through the padding, in a few groups of similar length so that there is little of it."""
    sorted_lengths, order = lengths.sort(descending=True)
    longest = sorted_lengths.tolist()
    weights = sum(p.numel() for layer in rnn.all_weights for p in layer)
    bounds = _group_bounds(longest, _POSITIONS_PER_CALL + _WEIGHTS_PER_CALL / weights)
    if len(bounds) == 2:
        return _run_padded(rnn, x.transpose(0, 1), lengths).transpose(0, 1)

    # One gather and one scatter for all groups: each costs a pass over the whole padded batch.
    batch, time, _ = x.shape
    groups = [slice(start, stop) for start, stop in pairwise(bounds)]
    cells = [order[g] * time + torch.arange(longest[g.start]).unsqueeze(1) for g in groups]
    index = torch.cat([c.flatten() for c in cells])
    inputs = x.flatten(0, 1).index_select(0, index).split([c.numel() for c in cells])
    outputs = torch.cat(
        [
            _run_padded(rnn, rows.unflatten(0, c.shape), sorted_lengths[g]).flatten(0, 1)
            for g, c, rows in zip(groups, cells, inputs, strict=True)
        ]
    )
    features = outputs.new_zeros(batch * time, outputs.shape[1]).index_add_(0, index, outputs)
    return features.view(batch, time, -1)


def _group_bounds(lengths: list[int], call_cost: float) -> list[int]:
    """Cut descending lengths where that saves most, for as long as a cut saves anything."""
    bounds = [0, len(lengths)]
    while len(bounds) <= _MAX_GROUPS:
        savings = [
            ((lengths[start] - lengths[cut]) * (stop - cut) - lengths[cut] * _ROWS_PER_STEP, cut)
            for start, stop in pairwise(bounds)
            for cut in range(start + 1, stop)
        ]
        saving, cut = max(savings, default=(0, 0))
        if saving <= call_cost:
            break
        bounds = sorted([*bounds, cut])
    return bounds


def _run_padded(rnn: nn.RNNBase, x: Tensor, lengths: Tensor) -> Tensor:
    """Run ``[time, batch, width]``. Padding comes last in each direction, so it changes nothing."""
    if not rnn.bidirectional:
        return _run_forwards(rnn, x, range(rnn.num_layers))

    time, batch, _ = x.shape
    steps = (lengths - 1 - torch.arange(time).unsqueeze(1)) % time
    mirror = (steps * batch + torch.arange(batch)).flatten()

    def reverse(rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, mirror).view(rows.shape)

    for layer in range(rnn.num_layers):
        if layer:
            x = F.dropout(x, rnn.dropout, rnn.training)
        ahead = _run_forwards(rnn, x, range(2 * layer, 2 * layer + 1))
        behind = _run_forwards(rnn, reverse(x), range(2 * layer + 1, 2 * layer + 2))
        x = torch.cat([ahead, reverse(behind)], dim=2)
    return x


def _run_forwards(rnn: nn.RNNBase, x: Tensor, layers: range) -> Tensor:
    """Run some of ``rnn.all_weights`` as a stack of layers that read forwards."""
    all_weights = rnn.all_weights
    weights: list[Tensor] = [weight for layer in layers for weight in all_weights[layer]]
    state = x.new_zeros(len(layers), x.shape[1], rnn.hidden_size)
    options = (True, len(layers), rnn.dropout, rnn.training, False, False)
    if isinstance(rnn, nn.LSTM):
        return torch.lstm(x, (state, state), weights, *options)[0]
    return torch.gru(x, state, weights, *options)[0]
