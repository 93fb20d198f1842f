"""Much that looks odd is meant. None of the five watchers speaks of it."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LinearLR
from torch.optim.swa_utils import AveragedModel

from lightning_ext import default_callbacks
from tests.callbacks.loss_check.models import (
    CLASSES,
    LSTM,
    MLP,
    ROWS,
    Model,
    Transformer,
    classes,
    findings_of,
    numbers,
)
from tests.callbacks.toys import Memory

STEPS = 260
HEALTHY = {}


def healthy(net=MLP, data=classes, cls=Model, **parts):
    def add(loss):
        HEALTHY[loss.__name__] = lambda: (
            cls(net(), loss, **{name: make() for name, make in parts.items()}),
            data(STEPS),
        )
        return loss

    return add


def frozen(module):
    return module.requires_grad_(False)


def noisy(x):
    return x + 0.3 * torch.randn_like(x)


one_output = partial(MLP, 1)


@healthy(LSTM)
def converged(m, x, y):
    return F.cross_entropy(m.net(x), y, label_smoothing=0.1)


@healthy(Transformer)
def log_softmax_twice(m, x, y):
    return F.cross_entropy(m.net(x).log_softmax(1), y) + F.nll_loss(m.net(x).log_softmax(1), y)


@healthy()
def capped_logits(m, x, y):
    return F.cross_entropy(30 * (m.net(x) / 30).tanh(), y)


@healthy()
def focal(m, x, y):
    logs = m.net(x).log_softmax(1)
    return F.nll_loss((1 - logs.exp()).square() * logs, y)


@healthy()
def dice(m, x, y):
    p, t = m.net(x).softmax(1), F.one_hot(y, CLASSES)
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


@healthy(one_output)
def binary_on_probabilities(m, x, y):
    return F.binary_cross_entropy(m.net(x).sigmoid()[:, 0], (y == 0).float())


@healthy()
def noisy_labels(m, x, y):
    return F.cross_entropy(m.net(x), y.where(x[:, -1, 0] > 0, (1e4 * x[:, -1, 1]).long() % CLASSES))


@healthy(scale=lambda: nn.Parameter(torch.tensor(2.0)))
def contrastive(m, x, y):
    scores = F.normalize(m.net(noisy(x))) @ F.normalize(m.net(noisy(x))).T * m.scale.exp()
    return F.nll_loss(scores.log_softmax(0), torch.arange(ROWS)) + F.cross_entropy(
        scores, torch.arange(ROWS)
    )


@healthy(one_output, numbers)
def ranking(m, x, y):
    scores = m.net(x)
    return F.softplus(-(scores - scores.T) * (y[:, None] - y).sign()).mean()


@healthy(one_output, numbers)
def listwise(m, x, y):
    return -(y.softmax(0) * m.net(x)[:, 0].log_softmax(0)).sum()


@healthy()
def triplet(m, x, y):
    return F.triplet_margin_loss(m.net(x), m.net(noisy(x)), m.net(x.roll(1, 0)))


@healthy(norm=lambda: nn.BatchNorm1d(24))
def batch_norm(m, x, y):
    return F.cross_entropy(m.net.head(m.norm(m.net.features(x))), y)


@healthy(teacher=lambda: frozen(MLP()))
def distillation(m, x, y):
    soft = (m.teacher(x) * 4).softmax(1)
    return F.kl_div((m.net(x) / 2).log_softmax(1), soft, reduction="batchmean")


@healthy()
def soft_targets_with_their_entropy(m, x, y):
    soft = F.one_hot(y, CLASSES) * 0.9 + 0.02
    return F.cross_entropy(m.net(x), soft) + (soft * soft.log()).sum(1).mean()


@healthy(predictor=lambda: nn.Linear(CLASSES, CLASSES))
def siamese_and_negative(m, x, y):
    return -F.cosine_similarity(m.predictor(m.net(noisy(x))), m.net(noisy(x)).detach()).mean()


@healthy(partial(MLP, 2), numbers)
def gaussian_likelihood(m, x, y):
    mean, log_variance = m.net(x).unbind(1)
    squares = (mean - y / 30).square() / log_variance.exp()
    return (log_variance + squares).mean() / 2 + math.log(2 * math.pi) / 2


@healthy(one_output)
def poisson(m, x, y):
    logs = m.net(x)[:, 0]
    return (logs.exp() - y * logs).mean() + (y + 1.0).lgamma().mean()


@healthy(partial(MLP, 8), decoder=lambda: nn.Linear(4, 24))
def variational_with_annealing(m, x, y):
    mean, log_variance = m.net(x).chunk(2, 1)
    z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    kl = (mean.square() + log_variance.exp() - log_variance - 1).mean()
    return F.mse_loss(m.decoder(z), x.flatten(1)) + m.global_step / 1000 * kl


@healthy(codes=lambda: nn.Embedding(16, CLASSES), decoder=lambda: nn.Linear(CLASSES, CLASSES))
def straight_through(m, x, y):
    z = m.net(x)
    q = m.codes(torch.cdist(z, m.codes.weight).argmin(1))
    commitment = F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
    return F.cross_entropy(m.decoder(z + (q - z).detach()), y) + commitment


@healthy(probe=lambda: nn.Linear(24, CLASSES))
def a_probe_and_a_logged_number(m, x, y):
    features, extra = m.net.features(x), torch.tensor(0.0)
    loss = F.cross_entropy(m.net.head(features), y) + extra + 1e-8
    m.last = loss.item()
    return loss + F.cross_entropy(m.probe(features.detach()), y)


@healthy()
def policy_gradient(m, x, y):
    policy = torch.distributions.Categorical(logits=m.net(x))
    action = policy.sample()
    reward = (action == y).float()
    return (
        -(policy.log_prob(action) * (reward - reward.mean())).mean()
        - 0.01 * policy.entropy().mean()
    )


@healthy()
def a_large_penalty(m, x, y):
    return F.cross_entropy(m.net(x), y) + (100 + 1e-4 * m.net.head.weight.square().sum())


@healthy(second=lambda: nn.Linear(24, 1))
def a_term_that_is_warmed_up(m, x, y):
    features, factor = m.net.features(x), float(m.global_step >= 1000)
    return F.cross_entropy(m.net.head(features), y) + factor * m.second(features).square().mean()


@healthy(
    experts=lambda: nn.ModuleList(nn.Linear(CLASSES, CLASSES) for _ in range(4)),
    router=lambda: nn.Linear(CLASSES, 4),
)
def mixture_of_experts(m, x, y):
    h = m.net(x)
    gate, chosen = (m.router(h) - torch.tensor([0, 0, 99, 99])).softmax(1).topk(1)
    output = torch.zeros_like(h)
    for index, expert in enumerate(m.experts[:3]):  # one is called on no rows, and one never
        rows = chosen[:, 0] == index
        output[rows] = gate[rows] * expert(h[rows])
    return F.cross_entropy(output, y)


@healthy(one_output)
def missing_targets_masked_afterwards(m, x, y):
    targets = (y > 2).float().where(y > 0, -1)
    return F.mse_loss(m.net(x).sigmoid()[:, 0], targets, reduction="none")[y > 0].mean()


def kernel(first, second):
    return (-torch.cdist(first, second).square() / 20).exp().mean()


@healthy()
def maximum_mean_discrepancy(m, x, y):
    real, made = x.flatten(1)[:, :CLASSES], m.net(x)
    return kernel(real, real) + kernel(made, made) - 2 * kernel(real, made)


@healthy()
def a_fixed_filter_made_in_the_step(m, x, y):
    smooth = frozen(nn.Linear(CLASSES, CLASSES, bias=False))
    smooth.weight.copy_(torch.eye(CLASSES))
    return F.cross_entropy(smooth(m.net(x)), y)


@healthy(one_output, numbers)
def a_forecast_beside_the_last_reading(m, x, y):
    return F.mse_loss(x[:, 0, 0] + m.net(x[:, [0] * 6])[:, 0], x[:, 0, 0] + 0.1 * y)


@healthy()
def q_learning(m, x, y):
    with torch.no_grad():
        target = 1 + 0.99 * m.net(x.roll(1, 0)).amax(1)
    return F.mse_loss(m.net(x).gather(1, y[:, None])[:, 0], target)


class WarmUp(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [
            {"scheduler": LinearLR(optimizer, 1e-6, 1, 20_000), "interval": "step"}
        ]


@healthy(cls=WarmUp)
def a_long_warm_up(m, x, y):
    return F.cross_entropy(m.net(x), y)


class FrozenLastLayer(Model):
    def on_after_backward(self):
        self.net.head.weight.grad = None

    def on_before_optimizer_step(self, optimizer):
        self.net.head.bias.grad.zero_()


@healthy(cls=FrozenLastLayer)
def a_gradient_cleared_on_purpose(m, x, y):
    return F.cross_entropy(m.net(x), y)


class Averaging(Model):
    def __init__(self, net, loss):
        super().__init__(net, loss, swa=AveragedModel(net), ema=copy.deepcopy(net))


@healthy(cls=Averaging)
def averages_that_start_late(m, x, y):
    return F.cross_entropy(m.net(x), y)


class Adversarial(Model):
    def __init__(self, net, loss):
        super().__init__(net, loss, generator=nn.Linear(8, 24))
        self.automatic_optimization = False

    def training_step(self, batch):
        fake = self.generator(torch.randn(ROWS, 8)).view_as(batch[0])
        for optimizer, loss in zip(self.optimizers(), self.loss(self, batch[0], fake), strict=True):
            optimizer.zero_grad(set_to_none=False)
            self.manual_backward(loss)
            optimizer.step()
            self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.net)]


@healthy(one_output, cls=Adversarial)
def gan(m, real, fake):
    yield F.softplus(-m.net(fake)).mean()
    yield F.softplus(m.net(fake.detach())).mean() + F.softplus(-m.net(real)).mean()


class AccumulatesByHand(Model):
    def __init__(self, net, loss):
        super().__init__(net, loss)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(self, *batch))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


@healthy(cls=AccumulatesByHand)
def accumulation_by_hand(m, x, y):
    return F.cross_entropy(m.net(x), y)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_set_up_has_no_finding_and_no_incident(name):
    callbacks, logger = default_callbacks(), Memory()
    findings_of(*HEALTHY[name](), callbacks, logger=logger)
    assert logger.texts == []


def test_there_are_enough_of_them():
    assert len(HEALTHY) >= 25
