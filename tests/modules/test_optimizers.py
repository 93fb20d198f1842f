"""Weight decay, schedulers that need the run's length, and what is logged about the pace."""

import time
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

from lightning_ext import InputError, ScalarHistory, SequenceClassifier
from lightning_ext.losses import MaskedMSELoss
from tests.modules.test_exact_training import Stream
from tests.support.models import Regressor
from tests.support.trainers import quiet_trainer

BATCHES = [(torch.ones(4, 3), torch.tensor([[1.0, torch.nan]] * 4))] * 7


@pytest.mark.parametrize("optimizer", [None, partial(SGD, weight_decay=0.01)])
@pytest.mark.parametrize("spared", [False, True])
def test_biases_and_norms_can_be_spared_weight_decay(optimizer, spared):
    options = {"optimizer": optimizer, "decay_biases_and_norms": not spared, "learning_rate": 0.5}
    model = SequenceClassifier(vocab_size=9, num_classes=2, **options)
    model.norm = nn.LayerNorm((2, 2))
    groups = model.configure_optimizers().param_groups
    decays = {p: group["weight_decay"] for group in groups for p in group["params"]}
    found = {name for name, p in model.named_parameters() if not decays[p]}
    names = {name for name, _ in model.named_parameters() if "bias" in name or "norm" in name}
    assert found == (names if spared else set())
    assert groups[-1]["lr"] == (0.5 if spared or optimizer else 25)


def rates(factory, callbacks=(), data=BATCHES, **options):
    history = ScalarHistory()
    trainer = quiet_trainer(callbacks=[history, *callbacks], log_every_n_steps=1, **options)
    model = Regressor(optimizer=partial(SGD, lr=0.1, momentum=0.9), lr_scheduler=factory)
    trainer.fit(model, DataLoader(data, None))
    return [rate for _, rate in history.history("train/learning_rate")]


def by_hand(factory, steps, **length):
    optimizer = SGD([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
    scheduler, found = factory(optimizer, **length), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    return found


ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.1)


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (ONE_CYCLE, "total_steps"),
        (lr_scheduler.CosineAnnealingLR, "T_max"),
        (partial(get_linear_schedule_with_warmup, num_warmup_steps=2), "num_training_steps"),
    ],
)
def test_a_scheduler_gets_the_number_of_steps_and_the_rate_is_logged(factory, name):
    found = rates(factory, max_epochs=2, accumulate_grad_batches=2)
    assert found == pytest.approx(by_hand(factory, 8, **{name: 8}))


def test_the_number_of_steps_follows_an_accumulation_schedule_or_max_steps():
    found = rates(ONE_CYCLE, [GradientAccumulationScheduler({1: 3})], max_epochs=2)
    assert found == pytest.approx(by_hand(ONE_CYCLE, 10, total_steps=10))
    found = rates(ONE_CYCLE, data=Stream(BATCHES), max_steps=5)
    assert found == pytest.approx(by_hand(ONE_CYCLE, 5, total_steps=5))
    with pytest.raises(InputError, match=r"needs total_steps.*max_steps"):
        rates(ONE_CYCLE, data=Stream(BATCHES))


def test_a_length_that_is_given_is_kept_with_its_interval():
    found = rates(partial(lr_scheduler.CosineAnnealingLR, T_max=2), max_epochs=2)
    assert found == pytest.approx([0.1] * 7 + [0.05] * 7)


@pytest.mark.parametrize(
    "loss", [MaskedMSELoss(), MaskedMSELoss(column_weights=[5, 1], reduction="sample_mean")]
)
def test_throughput_is_of_the_counted_elements_and_leaves_validation_out(loss, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(Regressor):
        def forward(self, x):
            now[0] += 0.5 if self.training else 100
            return super().forward(x)

    history = ScalarHistory()
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "log_every_n_steps": 3}
    loader = DataLoader(BATCHES, None)
    quiet_trainer(callbacks=[history], **options).fit(Slow(loss=loss), loader, loader)
    assert history.history("train/elements_per_second") == [(2, 8.0), (5, 8.0)]


def test_a_function_whose_length_is_optional_is_left_alone():
    def halving(optimizer, total_steps=None):
        assert total_steps is None
        return lr_scheduler.StepLR(optimizer, 1, 0.5)

    assert rates(halving, max_epochs=2) == pytest.approx([0.1] * 7 + [0.05] * 7)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_module_may_clip_in_its_own_way_with_the_fused_default(precision):
    class Clipping(Regressor):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            self.clip_gradients(optimizer, 1e-3, "norm")
            norms.append(torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item())

    norms, trainer = [], quiet_trainer(precision=precision)
    trainer.fit(Clipping(), torch.utils.data.DataLoader([(torch.ones(3), torch.ones(2))] * 2))
    assert norms == pytest.approx([1e-3] * 2, rel=1e-3)
    assert trainer.optimizers[0].defaults["fused"]
