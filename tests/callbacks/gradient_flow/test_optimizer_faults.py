import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

from tests.callbacks.gradient_flow.models import BODIES, Net, fit, make_body, names

each_body = pytest.mark.parametrize("body", BODIES)


@each_body
def test_a_parameter_that_no_optimizer_holds(body):
    model = Net(body, optimizer=lambda m: Adam(m.head.parameters()))
    [finding] = fit(model)
    assert (finding.kind, finding.parameters) == ("not_in_optimizer", names(model, "body"))


@each_body
def test_a_layer_replaced_after_the_optimizer_was_made_is_one_finding(body):
    def then_replace(model):
        optimizer = Adam(model.parameters())
        model.body = make_body(body)
        return optimizer

    model = Net(body, optimizer=then_replace)
    [finding] = fit(model)
    assert (finding.kind, finding.parameters) == ("not_in_optimizer", names(model, "body"))
    assert "no longer in the model" in finding.message


@each_body
def test_an_optimizer_that_holds_a_removed_layer(body):
    def then_remove(model):
        optimizer = Adam(model.parameters())
        model.body = nn.Identity()
        return optimizer

    model = Net(body, optimizer=then_remove)
    count = len(names(model, "body"))
    [finding] = fit(model)
    assert (finding.kind, len(finding.parameters)) == ("not_in_model", count)


@each_body
def test_layers_in_a_plain_list(body):
    class Listed(Net):
        def features(self, x):
            return self.layers[1](self.layers[0](self.body(x)))

    model = Listed()
    model.layers = [make_body(body), nn.Linear(8, 8)]
    [finding] = fit(model)
    assert finding.kind == "unregistered_layer"
    assert finding.parameters == [
        f"layers[{i}].{name}" for i, layer in enumerate(model.layers) for name in names(layer, "")
    ]
    assert "nn.ModuleList" in finding.message


@each_body
def test_a_zero_learning_rate(body):
    def groups(model):
        return Adam(
            [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
        )

    model = Net(body, optimizer=groups)
    [finding] = fit(model)
    assert (finding.kind, finding.parameters) == ("not_updating", names(model, "body"))
    assert "learning rate is 0" in finding.message


def test_a_schedule_that_stays_at_zero_is_reported_after_two_epochs():
    def stuck(model):
        optimizer = Adam(model.parameters())
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0)]

    [finding] = fit(Net(optimizer=stuck), steps=10, max_epochs=30)
    assert "learning rate is 0" in finding.message


@each_body
def test_an_update_lost_to_rounding(body):
    model = Net(body, optimizer=lambda m: SGD(m.parameters(), lr=1e-13))
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    [finding] = fit(model)
    unmoved = [name for name, p in model.named_parameters() if torch.equal(p, before[name])]
    assert (finding.kind, finding.parameters) == ("not_updating", unmoved)
    assert "lost to rounding in float32" in finding.message


def test_norm_weights_that_bfloat16_cannot_move():
    model = Net("transformer", optimizer=lambda m: Adam(m.parameters(), lr=5e-4))
    [finding] = fit(model, steps=24, precision="bf16-true")
    assert {"body.norm1.weight", "body.norm2.weight"} <= set(finding.parameters)
    assert (model.body.norm1.weight == 1).all()
    assert "head.weight" not in finding.parameters


@each_body
def test_step_is_never_called(body):
    class Forgets(Net):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))

    model = Forgets(body)
    model.automatic_optimization = False
    [finding] = fit(model)
    assert (finding.kind, finding.parameters) == ("not_updating", names(model, ""))
    assert "`step` was never called" in finding.message


def test_gradients_cleared_before_the_step():
    class Clears(Net):
        def on_before_optimizer_step(self, optimizer):
            optimizer.zero_grad()

    [finding] = fit(Clears())
    assert "cleared before the step" in finding.message
