"""Each fault in the loss itself gives one finding with its line, in any kind of network."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_ext import GradientFlowCheck, LossCheck, MaskedLossModule, check_loss
from lightning_ext.callbacks.loss_check import LossCheckError, LossCheckWarning
from lightning_ext.losses import MaskedBCEWithLogitsLoss, MaskedCrossEntropyLoss
from tests.callbacks.loss_check.models import (
    CLASSES,
    MLP,
    NETWORKS,
    Model,
    classes,
    findings_of,
    line_of,
    numbers,
)
from tests.callbacks.toys import Memory

pytestmark = pytest.mark.filterwarnings("ignore:LossCheck", "ignore:Using a target size")
FAULTS = {}


def fault(kind, outputs=CLASSES, data=classes):
    """Its line is the one marked as the fault."""

    def add(loss):
        FAULTS[loss.__name__] = loss, kind, outputs, data
        return loss

    return add


@fault("wrong_loss_input")
def double_softmax(m, x, y):
    output = m.net(x).softmax(-1)  # fault
    return F.cross_entropy(output.view(-1, CLASSES), y)


@fault("wrong_loss_input", outputs=1)
def double_sigmoid(m, x, y):
    output = nn.Sigmoid()(m.net(x))  # fault
    return nn.BCEWithLogitsLoss()(output.squeeze(1), (y > 2).float())


@fault("wrong_loss_input")
def softmax_in_own_cross_entropy(m, x, y):
    output = F.softmax(m.net(x), dim=1)  # fault
    return -output.log_softmax(1).gather(1, y[:, None]).mean()


@fault("wrong_loss_input")
def logits_as_logs(m, x, y):
    output = m.net(x)
    return F.nll_loss(output, y)  # fault


@fault("wrong_loss_input")
def probabilities_as_logs(m, x, y):
    output = m.net(x).softmax(1)  # fault
    return F.kl_div(output, F.one_hot(y, CLASSES).float(), reduction="batchmean")


@fault("wrong_loss_input")
def relu_on_logits(m, x, y):
    output = F.relu(m.net(x), inplace=True)  # fault
    return F.cross_entropy(output, y)


@fault("wrong_loss_input", outputs=1, data=numbers)
def tanh_below_its_targets(m, x, y):
    output = m.net(x).tanh()  # fault
    return F.mse_loss(output[:, 0], y)


@fault("wrong_softmax", outputs=1)
def one_class(m, x, y):
    output = m.net(x).softmax(1)  # fault
    return F.binary_cross_entropy(output, (y[:, None] > 2).float())


@fault("wrong_softmax", outputs=1)
def cross_entropy_of_one_class(m, x, y):
    return F.cross_entropy(m.net(x), (y[:, None] > 2).float())  # fault


@fault("wrong_softmax")
def over_the_batch(m, x, y):
    output = m.net(x).log_softmax(0)  # fault
    return F.nll_loss(output, y)


@fault("wrong_softmax")
def over_the_batch_by_hand(m, x, y):
    output = m.net(x).softmax(0)  # fault
    return -(output.log() * F.one_hot(y, CLASSES)).sum(1).mean()


@fault("broadcast", outputs=1, data=numbers)
def broadcast_by_hand(m, x, y):
    error = m.net(x) - y  # fault
    return error.square().mean()


@fault("broadcast", outputs=1, data=numbers)
def broadcast_in_a_loss(m, x, y):
    return F.l1_loss(m.net(x).squeeze(1), y.unsqueeze(1))  # fault


@fault("idle_term")
def term_made_anew(m, x, y):
    output = m.net(x)
    penalty = torch.tensor(output.square().mean().item())  # fault
    return F.cross_entropy(output, y) + 0.1 * penalty


@fault("idle_term")
def term_as_a_number(m, x, y):
    output = m.net(x)
    return F.cross_entropy(output, y) + 0.1 * output.square().mean().item()  # fault


@fault("idle_term")
def penalty_on_data(m, x, y):
    penalty = sum(p.data.norm() for p in m.parameters())  # fault
    return (F.cross_entropy(m.net(x), y) + 1e-3 * penalty) / 2


@fault("idle_term")
def term_without_gradients(m, x, y):
    with torch.no_grad():  # fault
        penalty = m.net(x).square().mean()
    return torch.stack([F.cross_entropy(m.net(x), y), penalty]).sum()


@fault("idle_term")
def term_of_the_batch_alone(m, x, y):
    penalty = F.mse_loss(x[:, 0], x[:, 1])  # fault
    return F.cross_entropy(m.net(x), y) + penalty


@fault("idle_term")
def output_against_itself(m, x, y):
    output = m.net(x)
    consistency = F.mse_loss(output, output.detach())  # fault
    return F.cross_entropy(output, y) + consistency


@fault("idle_term")
def no_straight_through(m, x, y):
    z, codes = m.net.features(x), m.net.head.weight
    q = codes[torch.cdist(z, codes).argmin(1)]  # fault
    return F.cross_entropy(m.decoder(q), y) + F.mse_loss(q, z.detach()) + F.mse_loss(z, q.detach())


@fault("wrong_loss_input", outputs=1)
def relu_before_sigmoid(m, x, y):
    output = m.net(x).relu()  # fault
    return F.binary_cross_entropy(output.sigmoid()[:, 0], (y > 2).float())


@fault("wrong_softmax")
def over_the_batch_with_soft_targets(m, x, y):
    output = m.net(x).softmax(0)  # fault
    return F.binary_cross_entropy(output, F.one_hot(y, CLASSES).float())


@fault("idle_term")
def term_cut_row_by_row(m, x, y):
    output = m.net(x)
    penalty = output.square().sum(1).detach()  # fault
    return (F.cross_entropy(output, y, reduction="none") + 0.1 * penalty).mean()


@fault("idle_term")
def term_through_numpy(m, x, y):
    output = m.net(x)
    penalty = torch.tensor(output.detach().numpy().std(), requires_grad=True)  # fault
    return F.cross_entropy(output, y) + 0.1 * penalty


@fault("layer_made_anew")
def new_layer(m, x, y):
    layer = nn.Linear(CLASSES, CLASSES)  # fault
    return F.cross_entropy(layer(m.net(x)), y)


@fault("non_finite_loss")
def log_of_logits(m, x, y):
    output = m.net(x).log()  # fault
    return F.nll_loss(output, y)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gives_one_finding_with_its_line(name, network):
    loss, kind, outputs, data = FAULTS[name]
    model = Model(NETWORKS[network](outputs), loss, decoder=nn.Linear(24, CLASSES))
    [finding] = findings_of(model, data(6))
    assert finding.kind == kind
    assert line_of(finding).endswith("# fault\n")


class Forgetful(Model):
    def __init__(self, net, backward, every=1):
        super().__init__(net, None)
        self.automatic_optimization, self.backward_by, self.every = False, backward, every

    def training_step(self, batch, batch_idx):
        self.backward_by(self, F.cross_entropy(self.net(batch[0]), batch[1]))
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()  # fault


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    "arguments", [(Model.manual_backward,), (lambda m, loss: loss.backward(), 16)]
)
def test_gradients_that_are_never_cleared(network, arguments):
    [finding] = findings_of(Forgetful(NETWORKS[network](), *arguments), classes(70))
    assert finding.kind == "gradients_not_cleared"
    assert line_of(finding).endswith("# fault\n")


@pytest.mark.parametrize("is_binary", [False, True])
def test_our_masked_losses_are_seen_through(is_binary):
    class Masked(MaskedLossModule):
        def __init__(self):
            super().__init__(MaskedBCEWithLogitsLoss() if is_binary else MaskedCrossEntropyLoss())
            self.net = MLP()

        def forward(self, x):
            return self.net(x).softmax(-1)  # fault

    data = [(x, F.one_hot(y, CLASSES).float() if is_binary else y, y > 0) for x, y in classes(6)]
    [finding] = findings_of(Masked(), data, accumulate_grad_batches=2)
    assert line_of(finding).endswith("# fault\n")


def test_a_nan_loss_that_starts_later_is_caught_too():
    def loss(m, x, y):
        shift = torch.tensor(5.0 - m.global_step // 3)
        return F.cross_entropy(m.net(x), y) + (m.net(x).mean() * 1e-3 + shift).log()  # fault

    [finding] = findings_of(Model(MLP(), loss), classes(80))
    assert (finding.kind, finding.operation) == ("non_finite_loss", "log")


def test_it_warns_logs_raises_or_stops_and_the_gradient_check_meets_no_new_error():
    def run(*callbacks, **options):
        model = Model(MLP(), double_softmax)
        findings_of(model, classes(9), list(callbacks), **options)
        return model.global_step

    logger = Memory()
    with pytest.warns(LossCheckWarning, match="probabilities from `softmax`"):
        assert run(LossCheck(), GradientFlowCheck("raise"), logger=logger) == 9
    assert [name for _, name, _ in logger.texts] == ["loss_check/findings"]
    assert run(GradientFlowCheck(), LossCheck("stop")) == 3
    with pytest.raises(LossCheckError) as raised:
        run(LossCheck("raise"))
    assert raised.value.findings[0].operation == "softmax"


def test_the_function_leaves_the_module_alone():
    model = Model(MLP(), logits_as_logs)
    before = model.net.head.weight.clone()
    assert [finding.operation for finding in check_loss(model, classes(1)[0])] == ["nll_loss"]
    assert torch.equal(model.net.head.weight, before)
    assert not check_loss(MLP(), classes(1)[0], loss_fn=lambda m, b: F.cross_entropy(m(b[0]), b[1]))
