import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_ext._utils.masks import length_mask
from lightning_ext.encoders import RNNEncoder, _rnn


def packed_reference(rnn, x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0]


@pytest.mark.parametrize("path", ["whole", "grouped", "packed"])
@given(
    cell=st.sampled_from(["lstm", "gru"]),
    layers=st.integers(1, 3),
    bidirectional=st.booleans(),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=8),
)
def test_features_and_gradients_equal_torchs_on_packed_sequences(
    path, cell, layers, bidirectional, lengths
):
    encoder = RNNEncoder(cell, 3, layers, bidirectional)
    encoder.build(2)
    rnn, lengths = encoder.rnn.double(), torch.tensor(lengths)
    x = torch.randn(len(lengths), 9, 2, dtype=torch.float64, requires_grad=True)
    real = length_mask(lengths, x)

    def outcome(run):
        features = run(rnn, x, lengths)[real]
        return features, torch.autograd.grad(features.sin().sum(), [x, *rnn.parameters()])

    cuts = [0, len(lengths)] if path == "whole" else sorted({0, 1, len(lengths) // 2, len(lengths)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_rnn, "_group_bounds", lambda *_: cuts)
        ours = outcome(_rnn.run_packed if path == "packed" else _rnn.run_grouped)
    torch.testing.assert_close(ours, outcome(packed_reference), atol=1e-12, rtol=0)


def test_a_long_tail_is_cut_off_and_even_lengths_are_not():
    assert _rnn._group_bounds([500, 480] + [10] * 40, 100) == [0, 2, 42]
    assert _rnn._group_bounds([12, 11] + [10] * 40, 100) == [0, 42]


def test_second_derivatives_pass_through_groups(monkeypatch):
    monkeypatch.setattr(_rnn, "_group_bounds", lambda *_: [0, 1, 3])
    encoder = RNNEncoder("lstm", 2)
    encoder.build(2)
    x = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    encoder.double()
    assert torch.autograd.gradgradcheck(lambda x: encoder(x, torch.tensor([1, 3, 2])), x)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_dropout_between_layers_acts_in_training_only(bidirectional):
    encoder = RNNEncoder("lstm", 8, 2, bidirectional, dropout=0.5)
    encoder.build(3)
    arguments = torch.randn(2, 4, 3), torch.tensor([4, 4])
    assert not torch.equal(encoder(*arguments), encoder(*arguments))
    assert torch.equal(encoder.eval()(*arguments), encoder(*arguments))
