"""Column weights, and counts that are known from the targets alone."""

import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader

from lightning_ext import InputError, losses
from tests.losses.cases import taking
from tests.support.models import Regressor
from tests.support.trainers import quiet_trainer

# How to make each, and the dimensions that its input has after the target's.
ELEMENTWISE = [
    (losses.MaskedMSELoss, ()),
    (losses.MaskedL1Loss, ()),
    (losses.MaskedHuberLoss, ()),
    (losses.MaskedBCEWithLogitsLoss, ()),
    (losses.MaskedGaussianNLLLoss, (2,)),
    (losses.MaskedQuantileLoss, (3,)),
    (lambda **options: losses.MaskedLoss(torch.mul, **options), ()),
]
WEIGHTS = torch.tensor([0.0, 1.0, 3.0])


@pytest.mark.parametrize("path", ["where", "bitwise", "accelerator"])
@pytest.mark.parametrize(("make", "extra"), ELEMENTWISE)
def test_column_weights_give_the_weighted_mean_of_the_known_targets(make, extra, path):
    input, target = torch.rand(4, 5, 3, *extra) + 0.1, torch.rand(4, 5, 3)
    known = torch.rand(4, 5, 3) < 0.6
    shares = WEIGHTS * known
    expected = (make(reduction="none")(input, target) * shares).sum() / shares.sum()
    with taking(path):
        found = make(column_weights=WEIGHTS.numpy())(input, target.where(known, torch.nan))
    torch.testing.assert_close(found, expected)


def test_column_weights_reach_validation_and_the_checkpoint():
    model = Regressor(loss=losses.MaskedL1Loss(column_weights=[1, 3]), learning_rate=0)
    torch.nn.init.zeros_(model.net[2].weight), torch.nn.init.zeros_(model.net[2].bias)
    data, trainer = DataLoader([(torch.ones(3), torch.tensor([1.0, 3.0]))] * 4, 2), quiet_trainer()
    trainer.fit(model, data, data)
    assert trainer.callback_metrics["train/loss"] == trainer.callback_metrics["val/loss"] == 2.5
    trainer.save_checkpoint("model.ckpt")
    restored = Regressor.load_from_checkpoint("model.ckpt")
    assert quiet_trainer().validate(restored, data, verbose=False) == [{"val/loss": 2.5}]


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 2], "2 weights, but the target has 3"), ([1, -1, 1], "each column")],
)
def test_bad_column_weights_are_named(weights, message):
    with pytest.raises(InputError, match=message):
        losses.MaskedMSELoss(column_weights=weights)(torch.ones(2, 3), torch.ones(2, 3))


@given(
    st.integers(0, 2**16),
    st.sampled_from(["mean", "sample_mean"]),
    st.sampled_from([None, 1, 2]),
    st.booleans(),
)
def test_the_count_of_the_targets_is_that_of_the_terms(seed, reduction, mask_ndim, weighted):
    torch.manual_seed(seed)
    mask = mask_ndim and torch.rand((4, 5)[:mask_ndim]) < 0.6
    weights = WEIGHTS if weighted else None
    target = torch.rand(4, 5, 3).where(torch.rand(4, 5, 3) < 0.7, torch.nan if mask is None else 0)
    labels, logits = (
        torch.randint(1, 3, (4, 5)).where(torch.rand(4, 5) < 0.7, -100),
        torch.rand(4, 5, 3),
    )
    cases = [
        (make(reduction=reduction, column_weights=weights), torch.rand(4, 5, 3, *extra), target)
        for make, extra in ELEMENTWISE
    ]
    entropy = losses.MaskedCrossEntropyLoss(weights, reduction=reduction)
    cases += [(entropy, logits, labels), (entropy, logits, target)]
    cases += [(losses.MaskedCTCLoss(reduction=reduction), torch.rand(4, 11, 3), labels)]
    for loss, input, own in cases:
        torch.testing.assert_close(
            loss.count_targets(own, mask), loss.terms(input, own, mask).count
        )


def test_counting_on_the_host_brings_no_weight_back_from_the_device():
    for loss, target in (
        (losses.MaskedCrossEntropyLoss(WEIGHTS), torch.tensor([0, 2])),
        (losses.MaskedMSELoss(column_weights=WEIGHTS), torch.ones(2, 3)),
    ):
        assert loss.to("meta").count_targets(target, torch.tensor([True, False])).is_meta
