"""One cause gives one finding, its advice fits, and one that proves untrue is withdrawn."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_ext import GradientFlowCheck, JSONLogger, check_gradient_flow
from lightning_ext._utils import devices
from lightning_ext.callbacks._tracing import _graph
from lightning_ext.report import write_report
from tests.callbacks.loss_check.models import CLASSES, LSTM, MLP, Model, classes, findings_of
from tests.support.models import Regressor

pytestmark = pytest.mark.filterwarnings("ignore:GradientFlowCheck")


def check(loss, steps=40, options=None, **parts):
    return findings_of(
        Model(MLP(), loss, **parts), classes(steps), [GradientFlowCheck()], **options or {}
    )


def test_a_layer_that_the_step_assigns_is_in_no_optimizer():
    def loss(m, x, y):
        m.last = nn.Linear(CLASSES, CLASSES)
        return F.cross_entropy(m.last(m.net(x)), y)

    [finding] = check(loss)
    assert (finding.kind, finding.parameters) == ("not_in_optimizer", ["last.weight", "last.bias"])


def test_one_factor_of_zero_is_one_finding_with_advice_that_fits():
    [finding] = check(lambda m, x, y: F.cross_entropy(m.net.head(m.net.features(x) * 0), y))
    assert finding.operation == "mul"
    assert "net.head.weight" in finding.parameters
    assert "batch_first" not in finding.message


def test_zeros_as_input_mention_batch_first_only_for_a_recurrent_layer():
    [finding] = check(lambda m, x, y: F.cross_entropy(m.net(torch.zeros_like(x)), y))
    assert "batch_first" not in finding.message
    model = Model(LSTM(), lambda m, x, y: F.cross_entropy(m.net(x[:, :1]), y))
    [finding] = findings_of(model, classes(40), [GradientFlowCheck()])
    assert "batch_first" in finding.message


def test_our_own_files_are_not_the_models_own_code():
    [finding] = check_gradient_flow(Regressor(), (torch.ones(2, 3), torch.full((2, 2), torch.inf)))
    assert "in the loss" in finding.message
    assert "own code" not in finding.message


def test_a_finding_whose_parameters_learn_later_is_withdrawn():
    def loss(m, x, y):
        last = getattr(m, {30: "late"}.get(m.global_step, ""), nn.Identity())
        return F.cross_entropy(last(m.net(x)), y)

    logger = JSONLogger()
    with pytest.warns(UserWarning, match="withdraws a finding"):
        assert not check(loss, options={"logger": logger}, late=nn.Linear(CLASSES, CLASSES))
    lines = Path(logger.log_dir, "summaries.jsonl").read_text().splitlines()
    assert sum("never called" in line for line in lines) == 2
    assert "never called" not in write_report(logger.log_dir).read_text()


def test_experts_get_one_summary_and_a_forgotten_layer_of_a_list_is_still_found():
    def layers():
        return nn.ModuleList(nn.Linear(CLASSES, CLASSES) for _ in range(3))

    def routed(m, x, y):
        return F.cross_entropy(m.layers[m.global_step % 2](m.net(x)), y)

    logger = JSONLogger()
    assert not check(routed, options={"logger": logger}, layers=layers())
    text = Path(logger.log_dir, "summaries.jsonl").read_text()
    assert text.count("gradient_flow/experts") == 1
    assert '["layers.2",0.0]' in text

    [finding] = check(
        lambda m, x, y: F.cross_entropy(m.layers[1](m.layers[0](m.net(x))), y), layers=layers()
    )
    assert finding.module == "layers.2"


def test_a_large_tensor_is_measured_in_pieces(monkeypatch):
    values = torch.randn(50, 7, 9).bfloat16().transpose(0, 2)
    whole = *_graph.peak_and_norm(values), _graph.fingerprint(values)
    monkeypatch.setattr(devices, "_MOST_AT_ONCE", 20)
    assert max(piece.numel() for piece in devices.pieces(values)) <= 20
    torch.testing.assert_close((*_graph.peak_and_norm(values), _graph.fingerprint(values)), whole)


def test_running_out_of_memory_costs_a_warning_and_not_the_run(monkeypatch):
    def exhausted(values):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_graph, "pieces", exhausted)
    model = Model(MLP(), lambda m, x, y: F.cross_entropy(m.net(x), y))
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert not findings_of(model, classes(30), [GradientFlowCheck()])
    assert model.global_step == 30
