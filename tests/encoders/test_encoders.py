import pytest
import torch
import torch.nn.functional as F

from lightning_ext._utils.masks import length_mask
from lightning_ext.encoders import CNNEncoder, PretrainedEncoder, RNNEncoder, TransformerEncoder
from lightning_ext.encoders._heads import Pooler
from tests.support.models import ENCODERS, save_tiny_bert


@pytest.mark.parametrize("name", ENCODERS)
def test_nan_in_the_padding_reaches_no_real_position_and_no_gradient(name):
    encoder = ENCODERS[name]()
    encoder.build(3)
    x, lengths = torch.randn(4, 6, 3), torch.tensor([6, 1, 0, 3])
    real = length_mask(lengths, x)
    x = x.where(real[..., None], torch.nan).requires_grad_()
    features = encoder(x, lengths)
    alone = [encoder(x[[i], :n], lengths[[i]])[0] for i, n in enumerate(lengths) if n]
    torch.testing.assert_close(features[real], torch.cat(alone))
    gradients = torch.autograd.grad(features[real].square().sum(), [x, *encoder.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not gradients[0][~real].any()


def test_the_cnn_is_torchs_convolution():
    encoder = CNNEncoder(4, (1, 2, 3, 6))
    encoder.build(3)
    x, expected = torch.randn(2, 5, 3), []
    for k, linear in zip(encoder.kernel_sizes, encoder.layers[0].filters, strict=True):
        kernel = linear.weight.view(4, k, 3).transpose(1, 2)
        padded = F.pad(x.transpose(1, 2), (k // 2, (k - 1) // 2))
        expected.append(F.conv1d(padded, kernel, linear.bias).relu().transpose(1, 2))
    torch.testing.assert_close(encoder(x, torch.tensor([5, 5])), torch.cat(expected, 2))


@pytest.mark.parametrize("kind", ["first", "last", "mean", "max", "attention"])
def test_pooling_is_the_plain_formula_on_each_rows_real_part(kind):
    pool, query = Pooler(kind, 3), torch.randn(3)
    if kind == "attention":
        pool.query.data = query
    plain = {
        "first": lambda row: row[0],
        "last": lambda row: row[-1],
        "mean": lambda row: row.mean(0),
        "max": lambda row: row.amax(0),
        "attention": lambda row: (row @ query).softmax(0) @ row,
    }[kind]
    x, lengths = torch.randn(4, 5, 3) - 2, torch.tensor([5, 2, 0, 1])
    x = x.where(length_mask(lengths, x)[..., None], torch.nan)
    expected = [plain(row[:n]) if n else torch.zeros(3) for row, n in zip(x, lengths, strict=True)]
    torch.testing.assert_close(pool(x, lengths), torch.stack(expected))


def test_a_long_mean_does_not_overflow_in_half_precision():
    x = torch.full((1, 1000, 2), 300.0, dtype=torch.float16)
    torch.testing.assert_close(Pooler("mean", 2)(x, torch.tensor([1000])), x[:, 0])


def test_a_pretrained_encoder_gives_the_models_own_features_and_is_ready_to_train():
    from transformers import AutoModel

    encoder = PretrainedEncoder(save_tiny_bert("bert"))
    assert all(module.training for module in encoder.modules())
    ids = torch.tensor([[2, 7, 12, 3]])
    expected = AutoModel.from_pretrained("bert")(ids).last_hidden_state
    torch.testing.assert_close(encoder.eval()(ids, torch.tensor([4])), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RNNEncoder("rnn"), "cell is 'rnn'"),
        (lambda: RNNEncoder(hidden_size=0), "hidden_size is 0"),
        (lambda: CNNEncoder(kernel_sizes=()), "kernel_sizes"),
        (lambda: CNNEncoder(dropout=1.0), "dropout is 1.0"),
        (lambda: TransformerEncoder(10, num_heads=4), "multiple of num_heads"),
        (lambda: PretrainedEncoder("."), "cannot be loaded"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
