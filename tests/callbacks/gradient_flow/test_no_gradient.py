import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_ext.callbacks.gradient_flow import (
    GradientFlowCheck,
    GradientFlowWarning,
    check_gradient_flow,
)
from tests.callbacks.gradient_flow.models import BODIES, Net, batches, blamed_line, fit, names
from tests.support.trainers import quiet_trainer


def detach(x):
    x.mean().item()
    return x.detach()  # here


def data(x):
    return x.data  # here


def item(x):
    value = x.mean().item()  # here
    x.sum().item()
    return torch.full(x.shape, value)


def item_then_arithmetic(x):
    return torch.ones(x.shape) * (2 * x.mean().item())  # here


def tensor(x):
    return torch.tensor(x)  # here


def long(x):
    return (10 * x).long().float()  # here


def to(x):
    return (10 * x).to(torch.int32).float()  # here


def argmax(x):
    ids = x.argmax(-1)  # here
    return F.one_hot(ids, 8).float()


def no_grad(x):
    with torch.no_grad():  # here
        y = x * 2
        return y + x


def threshold(x):
    return (x > 0).float()  # here


def through_numpy(x):
    values = x.detach().numpy()  # here
    return torch.from_numpy(values * 2)


def after_a_mask(x):
    keep = x > 0
    return x.detach() * keep * (x < 5)  # here


def into_a_buffer(x):
    buffer = torch.empty(x.shape)
    for row in range(len(x)):
        buffer[row] = x[row].detach()  # here
    return buffer


def requires_grad_again(x):
    return x.detach().requires_grad_()  # here


OPERATIONS = {cut: cut.__name__ for cut in (detach, data, item, tensor, long, to, argmax, no_grad)}
DISGUISED = {
    item_then_arithmetic: "item",
    threshold: "gt",
    through_numpy: "detach",
    after_a_mask: "detach",
    into_a_buffer: "detach",
    requires_grad_again: "detach",
}


@pytest.mark.parametrize(
    ("body", "cut"),
    [(body, cut) for body in BODIES for cut in OPERATIONS] + [("mlp", cut) for cut in DISGUISED],
)
def test_a_cut_gives_one_finding_with_its_line(body, cut):
    model = Net(body, neck=cut)
    [finding] = fit(model, steps=5)
    assert finding.kind == "no_gradient"
    assert finding.parameters == names(model, "body")
    assert (finding.file, finding.line) == blamed_line(cut)
    assert (finding.module, finding.operation) == ("neck", (OPERATIONS | DISGUISED)[cut])
    assert f'File "{finding.file}", line {finding.line}' in finding.message


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("evaluating", [False, True])
def test_a_no_grad_block_around_a_module_is_one_finding(body, evaluating):
    class Blocked(Net):
        def features(self, x):
            with torch.no_grad():  # here
                return self.body(x)

    model = Blocked(body).train(not evaluating)
    [finding] = fit(model)
    assert finding.parameters == names(model, "body")
    assert (finding.file, finding.line) == blamed_line(Blocked)


@pytest.mark.parametrize("body", BODIES)
def test_a_module_that_is_never_called_is_named(body):
    class Skips(Net):
        def features(self, x):
            return x.type_as(next(self.body.parameters()))

    model = Skips(body)
    [finding] = fit(model)
    assert (finding.kind, finding.module, finding.line) == ("no_gradient", "body", None)
    assert finding.parameters == names(model, "body")
    assert "`body` was never called" in finding.message


def test_a_discarded_result_is_traced_to_where_it_ends():
    class Forgets(Net):
        def features(self, x):
            self.body(x).relu()  # here
            return x

    [finding] = fit(Forgets())
    assert (finding.file, finding.line) == blamed_line(Forgets)
    assert "never reaches the loss" in finding.message


def test_two_causes_give_two_findings():
    model = Net(neck=detach)
    model.spare = nn.Parameter(torch.ones(2))
    found = {finding.operation: finding.parameters for finding in fit(model)}
    assert found == {"detach": names(model, "body"), None: ["spare"]}


def test_a_detached_branch_that_is_added_is_no_teacher():
    class Branches(Net):
        def forward(self, x):
            return self.head(x).mean(1) + self.body(x).detach().mean(1)[:, :3]  # here

    [finding] = fit(Branches())
    assert (finding.file, finding.line) == blamed_line(Branches)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_without_a_graph_gets_its_line_before_torchs_error(accumulate):
    class Rounded(Net):
        def forward(self, x):
            return super().forward(x).long().float()  # here

    model, check = Rounded(), GradientFlowCheck()
    trainer = quiet_trainer(callbacks=[check], accumulate_grad_batches=accumulate)
    with pytest.warns(GradientFlowWarning), pytest.raises(RuntimeError, match="not require grad"):
        trainer.fit(model, iter(batches(4)))
    [finding] = check.findings
    assert finding.parameters == names(model, "")
    assert (finding.file, finding.line) == blamed_line(Rounded)


def test_a_reentrant_checkpoint_is_blamed_only_when_it_is_the_cause():
    class Checkpointed(Net):
        needs_grad = False

        def features(self, x):
            x = x.clone().requires_grad_(self.needs_grad)
            return self.neck(checkpoint(self.body, x, use_reentrant=True).tanh())

    [finding] = fit(Checkpointed())
    assert "use_reentrant=False" in finding.message
    model = Checkpointed(neck=detach)
    model.needs_grad = True
    [finding] = fit(model)
    assert (finding.file, finding.line) == blamed_line(detach)
    assert finding.parameters == names(model, "body")


def test_a_cut_that_starts_late_is_found_by_a_periodic_check():
    model = Net()
    model.neck.function = lambda x: detach(x) if model.global_step >= 7 else x
    [finding] = fit(model, steps=20, check=GradientFlowCheck(every_n_steps=10, patience=6))
    assert (finding.file, finding.line) == blamed_line(detach)


def test_unfreezing_starts_a_check():
    class Thaws(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.body.requires_grad_(batch_idx >= 10)

    model = Thaws(neck=detach)
    model.body.requires_grad_(False)
    assert fit(model, steps=10, check=GradientFlowCheck(every_n_steps=None)) == []
    [finding] = fit(model, steps=18, check=GradientFlowCheck(every_n_steps=None))
    assert finding.parameters == names(model, "body")


def test_a_forgotten_backward_is_named():
    model = Net()
    model.automatic_optimization = False
    [finding] = fit(model)
    assert "backward was never called" in finding.message


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["plain", "skip", "cut", "cut branch"]), min_size=1, max_size=5))
def test_the_parameters_named_are_those_that_autograd_leaves_without_gradient(wiring):
    def loss_fn(layers, x):
        for layer, how in zip(layers, wiring, strict=False):
            y = layer(x).tanh()
            x = {"plain": y, "skip": x, "cut": y.detach(), "cut branch": x + y.detach()}[how]
        return layers[-1](x).square().mean()

    layers, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(len(wiring) + 1)), torch.randn(4, 3)
    findings = check_gradient_flow(layers, x, loss_fn=loss_fn, steps=5)
    loss_fn(layers, x).backward()
    expected = [name for name, parameter in layers.named_parameters() if parameter.grad is None]
    assert sorted(name for finding in findings for name in finding.parameters) == sorted(expected)
