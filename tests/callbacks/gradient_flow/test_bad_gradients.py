import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_ext.callbacks.gradient_flow import GradientFlowCheck
from tests.callbacks.gradient_flow.models import BODIES, Net, batches, blamed_line, fit, names


def rounded(x):
    return (4 * x).round() * 2  # here


def signs(x):
    return torch.sign(x)  # here


def logarithm(x):
    masked = x.masked_fill(x > 100, -math.inf).exp()
    return torch.log(masked - 1)  # here


def overflow(x):
    return (1000 * x).exp()  # here


def root_of_zero(x):
    return x + (x * 0).sqrt() + x  # here


def hidden_by_where(x):
    roots = x.sqrt()  # here
    return torch.where(x > 0, roots * x, 0)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("flat", "operation"), [(rounded, "round"), (signs, "sign")])
def test_a_flat_operation_gives_zero_gradient_with_its_line(body, flat, operation):
    model = Net(body, neck=flat)
    [finding] = fit(model)
    assert (finding.kind, finding.module, finding.operation) == ("zero_gradient", "neck", operation)
    assert finding.parameters == names(model, "body")
    assert (finding.file, finding.line) == blamed_line(flat)


@pytest.mark.parametrize("body", BODIES)
def test_a_dead_layer_is_one_finding_with_the_layers_on_both_sides(body):
    model = Net(body)
    model.neck = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
    nn.init.constant_(model.neck[0].bias, -100)
    [finding] = fit(model)
    assert (finding.kind, finding.module) == ("zero_gradient", "neck.1")
    assert finding.parameters == names(model, "body", "neck", "head.weight")


def test_rounding_the_output_is_not_taken_for_an_empty_batch():
    class Rounds(Net):
        def forward(self, x):
            return super().forward(x).round()  # here

    model = Rounds()
    [finding] = fit(model)
    assert finding.parameters == names(model, "")
    assert (finding.file, finding.line) == blamed_line(Rounds)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    ("fault", "operation", "direction"),
    [
        (logarithm, "log", "forward"),
        (overflow, "exp", "forward"),
        (root_of_zero, "sqrt", "backward"),
        (hidden_by_where, "sqrt", "forward"),
    ],
)
def test_nan_is_reported_once_with_where_it_first_appears(body, fault, operation, direction):
    model = Net(body, neck=fault)
    [finding] = fit(model)
    assert (finding.kind, finding.module) == ("non_finite_gradient", "neck")
    assert (finding.file, finding.line, finding.operation) == (*blamed_line(fault), operation)
    assert f"{direction} pass" in finding.message
    if direction == "backward":
        assert finding.parameters == names(model, "body")


@pytest.mark.parametrize("accumulate", [1, 3])
def test_nan_in_the_batch_is_blamed_on_the_batch(accumulate):
    data = batches(6)
    data[1][0][0, 0, 0] = math.nan
    [finding] = fit(Net(), data=data, accumulate_grad_batches=accumulate)
    assert finding.module == "body.0"
    assert "from the batch" in finding.message


@pytest.mark.parametrize("every_n_steps", [10, None])
def test_nan_between_checks_is_found_and_the_advice_finds_its_line(every_n_steps):
    def late():
        model = Net()
        model.neck.function = lambda x: logarithm(x) if model.global_step == 6 else x
        return model

    [finding] = fit(late(), steps=12, check=GradientFlowCheck(every_n_steps=every_n_steps))
    assert "finite at step 2" in finding.message
    assert "StepGuard catches it" in finding.message
    [finding] = fit(late(), steps=12, check=GradientFlowCheck(every_n_steps=1, trace="always"))
    assert (finding.file, finding.line) == blamed_line(logarithm)


@pytest.mark.parametrize("fault", [logarithm, root_of_zero])
def test_nan_that_no_loss_scale_cures_is_reported(fault):
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    [finding] = fit(Net(neck=fault), steps=20, plugins=scaled)
    assert finding.kind == "non_finite_gradient"
    assert (finding.file, finding.line) == blamed_line(fault)
