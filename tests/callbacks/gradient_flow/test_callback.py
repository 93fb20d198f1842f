import pickle
import signal

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.overrides import _get_current_function_mode_stack

from lightning_ext._utils.errors import InputError
from lightning_ext.callbacks._tracing import _graph, _trace
from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, GradientFlowError, _callback
from tests.callbacks.gradient_flow.models import Net, batches, fit, names
from tests.support.devices import StrictDevice, host_reads
from tests.support.trainers import quiet_trainer


def cut():
    return Net(neck=lambda x: x.detach())


def assert_no_hooks():
    assert not _get_current_function_mode_stack()
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert not nn.modules.module._global_backward_hooks
    assert not nn.modules.module._global_backward_pre_hooks


def test_a_finding_is_reported_once_however_often_it_is_checked():
    assert len(fit(cut(), steps=40, check=GradientFlowCheck(every_n_steps=3))) == 1


def test_raise_ends_the_fit_with_an_error_that_can_be_pickled():
    check = GradientFlowCheck("raise")
    trainer = quiet_trainer(callbacks=[check])
    with pytest.raises(GradientFlowError, match="cut by `detach`") as caught:
        trainer.fit(cut(), iter(batches(30)))
    assert trainer.global_step == 5
    assert pickle.loads(pickle.dumps(caught.value)).findings == check.findings
    assert_no_hooks()


def test_stop_ends_the_fit_early():
    model = cut()
    assert len(fit(model, steps=30, check=GradientFlowCheck("stop"))) == 1
    assert model.global_step == 5


@pytest.mark.parametrize(
    ("patterns", "reported"),
    [
        ({"exclude": ["body.*"]}, ()),
        ({"exclude": ["body"]}, ()),
        ({"exclude": ["body.0"]}, ("body.2",)),
        ({"include": ["*.0.bias"]}, ("body.0.bias",)),
    ],
)
def test_patterns_exempt_parameters(patterns, reported):
    model = cut()
    findings = fit(model, check=GradientFlowCheck(**patterns))
    assert [name for f in findings for name in f.parameters] == names(model, *reported)


def test_an_include_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="matches nothing"):
        quiet_trainer(callbacks=[GradientFlowCheck(include=["bdy"])]).fit(Net(), iter(batches(1)))


@pytest.mark.parametrize(
    "argument",
    [
        {"on_finding": "fail"},
        {"trace": True},
        {"patience": 0},
        {"every_n_steps": 0},
        {"exclude": [1]},
    ],
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises(InputError, match=next(iter(argument))):
        GradientFlowCheck(**argument)


def test_a_second_fit_starts_afresh():
    check = GradientFlowCheck()
    assert fit(cut(), check=check)
    assert fit(Net(), check=check) == []


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_gives_the_parameters_and_says_why_not_the_line(whole):
    model = cut()
    if not whole:
        model.head.compile(backend="eager")
    [finding] = fit(torch.compile(model, backend="eager", fullgraph=False) if whole else model)
    assert (finding.parameters, finding.line) == (names(model, "body"), None)
    assert "because the model is compiled" in finding.message


def test_a_compiled_function_inside_a_traced_step_still_runs():
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
    [finding] = fit(Net(neck=lambda x: compiled(x).detach()))
    assert finding.operation == "detach"


def test_a_trace_that_fails_costs_only_the_line(monkeypatch):
    monkeypatch.setattr(_trace.LineageTracker, "after", lambda *_: 1 / 0)
    model = cut()
    [finding] = fit(model)
    assert (finding.parameters, finding.line) == (names(model, "body"), None)


def test_an_error_in_a_traced_step_leaves_no_hook():
    with pytest.raises(ZeroDivisionError):
        fit(Net("transformer", neck=lambda x: 1 / 0))
    assert_no_hooks()


def test_an_interrupt_inside_a_frozen_transformer_leaves_no_hook():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Net("transformer")
    model.body.requires_grad_(False).eval().norm1.register_forward_hook(interrupt)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit(model)
    signal.signal(signal.SIGINT, handler)  # Lightning ignores further interrupts
    assert_no_hooks()


def test_skipping_the_rest_of_an_epoch_leaves_no_hook():
    class Skips(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx else None

        def on_train_epoch_end(self):
            assert_no_hooks()

    assert fit(Skips(), max_epochs=3) == []


def test_a_strategy_that_hides_gradients_is_said_so(monkeypatch):
    monkeypatch.setattr(_callback, "hides_gradients", lambda trainer: True)
    with pytest.warns(UserWarning, match="GradientFlowCheck is off"):
        quiet_trainer(callbacks=[GradientFlowCheck()]).fit(cut(), iter(batches(6)))


def reads_by_step(layers, checks):
    model = Net(optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=0.1))
    model.body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
    counts = []

    class Count(Callback):
        def on_train_batch_end(self, *_):
            counts.append(len(reads))
            reads.clear()

    with host_reads() as reads:
        fit(model, callbacks=[Count()], check=checks)
    return counts


def test_only_checked_steps_read_the_device_and_not_once_for_each_tensor():
    few, many = (reads_by_step(n, GradientFlowCheck(every_n_steps=6)) for n in (1, 12))
    assert few == many
    unchecked = few[3]  # the model's own `item`
    assert [count - unchecked for count in few[1:]] == [2, 2, 0, 0, 2, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_measures_stay_on_the_device_and_need_no_float64(dtype):
    tensor = torch.empty(3, 5, dtype=dtype, device="meta").T
    with StrictDevice():
        results = [*_graph.peak_and_norm(tensor), _graph.fingerprint(tensor)]
    assert all(result.is_meta and result.ndim == 0 for result in results)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_fingerprint_sees_the_smallest_updates_even_if_they_cancel(dtype):
    for weights in (torch.tensor([0.3, 0.4]), torch.ones(1), torch.zeros(()), torch.randn(999)):
        weights = weights.to(dtype)
        away = torch.tensor([9, -9] * 500, dtype=dtype)[: weights.numel()].view(weights.shape)
        assert _graph.fingerprint(weights) == _graph.fingerprint(weights.clone())
        assert _graph.fingerprint(weights) != _graph.fingerprint(weights.nextafter(away))
