"""A loss of one's own, written on the base or on one of ours, is masked like any other."""

import pytest
import torch
import torch.nn.functional as F

from lightning_ext import InputError, losses
from tests.losses.cases import taking
from tests.support.models import Regressor

PATHS = ["where", "bitwise", "accelerator"]


class Laplace(losses.MaskedLossBase):
    """Undefined at zero, with a parameter, and with two outputs for each target."""

    def __init__(self):
        super().__init__()
        self.floor = torch.nn.Parameter(torch.tensor(0.0, dtype=torch.float64))

    def elementwise(self, input, target):
        assert (input[..., 1] > 0).all()
        scale = input[..., 1] + self.floor
        return (input[..., 0] - target).abs() / scale + scale.log()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("mask_shape", [(4,), (4, 5)])
def test_an_own_formula_never_meets_what_is_masked(path, mask_shape):
    loss, mask = Laplace(), torch.arange(20)[: torch.Size(mask_shape).numel()].view(mask_shape) % 2
    input, target = torch.rand(4, 5, 2).double() + 0.1, torch.randn(4, 5).double()
    mask = mask.bool()
    input[~mask], target[~mask] = torch.nan, torch.nan
    input.requires_grad_()
    with taking(path):
        found = loss(input, target, mask)
    expected = loss.elementwise(input[mask], target[mask]).mean()
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(value, [input, loss.floor]) for value in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("base", "input_shape", "target"),
    [
        (losses.MaskedMSELoss, (6,), torch.ones(6)),
        (losses.MaskedL1Loss, (6,), torch.ones(6)),
        (losses.MaskedHuberLoss, (6,), torch.ones(6)),
        (losses.MaskedBCEWithLogitsLoss, (6,), torch.ones(6)),
        (losses.MaskedCrossEntropyLoss, (6, 3), torch.arange(6) % 3),
        (losses.MaskedCrossEntropyLoss, (6, 3), torch.eye(3).repeat(2, 1)),
        (losses.MaskedGaussianNLLLoss, (6, 2), torch.ones(6)),
        (losses.MaskedQuantileLoss, (6, 3), torch.ones(6)),
    ],
)
def test_an_override_of_a_shipped_formula_is_what_is_computed(base, input_shape, target, path):
    class Rooted(base):
        def elementwise(self, input, target):
            assert (input > 0).all()
            return (super().elementwise(input, target) + 9).sqrt()

    input, mask = torch.rand(input_shape) + 0.1, torch.arange(6) % 2 == 1
    input[~mask] = torch.nan
    expected = (base(reduction="none")(input[mask], target[mask]) + 9).sqrt().mean()
    with taking(path):
        torch.testing.assert_close(Rooted().terms(input, target, mask).mean(), expected)


def test_a_formula_over_classes_takes_class_indices():
    class Hinge(losses.MaskedLossBase):
        def elementwise(self, input, target):
            return F.multi_margin_loss(input, target, reduction="none")

    input, target = torch.randn(4, 3), torch.tensor([0, 99, 2, 1])
    expected = F.multi_margin_loss(input[target < 3], target[target < 3])
    torch.testing.assert_close(Hinge()(input, target, target < 3), expected)


def test_what_a_subclass_lacks_or_gets_wrong_is_named():
    class Reduces(losses.MaskedLossBase):
        def elementwise(self, input, target):
            return F.l1_loss(input, target)

    with pytest.raises(NotImplementedError, match="must define elementwise"):
        losses.MaskedLossBase()(torch.ones(2), torch.ones(2))
    with pytest.raises(InputError, match=r"elementwise returned shape \(\)"):
        Reduces()(torch.ones(2), torch.ones(2))
    with pytest.raises(InputError, match="Nothing is broadcast"):
        Reduces()(torch.ones(2), torch.ones(2, 1))


def test_a_module_refuses_an_own_forward_that_it_would_not_call():
    class Doubled(losses.MaskedMSELoss):
        def forward(self, *args):
            return 2 * super().forward(*args)

    with pytest.raises(InputError, match=r"Doubled overrides forward.*override elementwise"):
        Regressor(loss=Doubled())
