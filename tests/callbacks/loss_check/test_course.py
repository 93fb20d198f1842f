"""A loss that fails to fall gives one finding, with the cause that the evidence supports."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_ext import JSONLogger, LossCheck, MaskedLossModule
from lightning_ext.callbacks._tracing._rerun import Rerun
from lightning_ext.losses import MaskedMSELoss
from lightning_ext.report import write_report
from tests.callbacks.loss_check.models import (
    CLASSES,
    MLP,
    NETWORKS,
    Model,
    classes,
    findings_of,
    line_of,
)
from tests.support.devices import host_reads
from tests.support.trainers import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:LossCheck")
STEPS = 300


def cross_entropy(m, x, y):
    return F.cross_entropy(m.net(x), y)


def parted(steps=STEPS, seed=0):
    return [
        (x, y)
        for (x, _), (_, y) in zip(classes(steps, seed), classes(steps, seed + 5), strict=True)
    ]


def adam(rate, **options):
    return partial(torch.optim.Adam, lr=rate, **options)


CAUSES = {
    "labels": lambda net: (Model(net(), cross_entropy), parted(), "labels belong"),
    "mixed rows": lambda net: (
        Model(net(mixes=True), cross_entropy),
        classes(STEPS),
        "affect each other",
    ),
    "a high rate": lambda net: (
        Model(net(), cross_entropy, adam(3.0)),
        classes(STEPS),
        "Lower the learning rate",
    ),
    "a low rate": lambda net: (
        Model(net(), cross_entropy, adam(1e-7)),
        classes(STEPS),
        "Raise the learning rate",
    ),
    "a lost input": lambda net: (
        Model(net(), lambda m, x, y: cross_entropy(m, x * 1e-9, y)),
        classes(STEPS),
        "Look in the architecture",
    ),
    "ascent": lambda net: (
        Model(net(), cross_entropy, adam(3e-3, maximize=True)),
        classes(STEPS),
        "keeps rising",
    ),
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_gives_one_finding_within_300_steps(cause, network):
    model, data, words = CAUSES[cause](NETWORKS[network])
    [finding] = findings_of(model, data)
    assert words in finding.message
    assert finding.kind == ("rising_loss" if cause == "ascent" else "stalled_loss")
    if cause == "mixed rows":
        assert line_of(finding).endswith("# mixes\n")
    constant = float(finding.message.split("a constant answer scores ")[1].split()[0].rstrip("."))
    assert constant == pytest.approx(math.log(CLASSES), abs=0.06)


def sgd(**options):
    return partial(torch.optim.SGD, lr=0.1, **options)


def with_schedule(parameters):
    optimizer = torch.optim.Adam(parameters, 3e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize(
    ("optimizer", "options", "words"),
    [
        (sgd(), {"gradient_clip_val": 1e-5}, "gradient_clip_val=1e-05"),
        (sgd(), {"gradient_clip_val": 1e-7, "gradient_clip_algorithm": "value"}, "clipping"),
        (sgd(weight_decay=5.0), {}, "not with weight_decay=5.0"),
        (adam(3e-3, eps=100.0), {}, "not with eps=100.0"),
        (with_schedule, {}, "the schedule has lowered"),
    ],
)
def test_a_setting_that_keeps_the_weights_from_moving_is_named(optimizer, options, words):
    model = Model(MLP(), cross_entropy, optimizer)
    [finding] = findings_of(model, classes(150), [LossCheck(patience=60)], **options)
    assert words in finding.message
    assert "labels" not in finding.message


def test_a_loss_with_the_wrong_sign_is_named_and_a_negative_one_that_is_meant_is_not():
    def similarity(m, x, y):
        return -F.cosine_similarity(m.net(x), F.one_hot(y, CLASSES).float()).sum()

    def negated(m, x, y):
        return -cross_entropy(m, x, y)

    assert not findings_of(Model(MLP(), similarity), classes(STEPS))
    [finding] = findings_of(Model(MLP(), negated), classes(STEPS))
    assert finding.kind == "unbounded_loss"


@pytest.mark.parametrize("learns", [True, False])
def test_batches_of_one_row_are_held_against_the_average_of_many(learns):
    data = [(x[:1] * (1 if learns else 1e-9), y[:1]) for x, y in classes(400)]
    found = findings_of(Model(MLP(), cross_entropy), data)
    assert [finding.kind for finding in found] == ([] if learns else ["stalled_loss"])


def test_a_loss_that_falls_only_to_the_targets_variance_is_at_chance():
    class Regressor(MaskedLossModule):
        def __init__(self):
            super().__init__(MaskedMSELoss(), learning_rate=0.01)
            self.net = MLP(1)

        def forward(self, x):
            return self.net(x)[:, 0]

    data = [(x, 3 + torch.randn(len(x)).where(y > 0, math.nan)) for x, y in classes(2 * STEPS)]
    [finding] = findings_of(Regressor(), data, accumulate_grad_batches=2)
    assert "labels belong" in finding.message


def test_the_experiments_change_nothing_in_the_run_and_keep_to_their_budget(monkeypatch):
    calls, step = [], Rerun.step
    monkeypatch.setattr(Rerun, "step", lambda *args, **kw: calls.append(1) or step(*args, **kw))

    def outcome(callbacks):
        torch.manual_seed(0)
        model = Model(NETWORKS["transformer"](), None, norm=torch.nn.BatchNorm1d(6))
        model.loss = lambda m, x, y: cross_entropy(m, m.norm(x) * 1e-9, y)
        found = findings_of(model, classes(STEPS), callbacks)
        return len(found), (model.state_dict(), torch.rand(()))

    (count, state), (*_, expected) = (
        outcome([LossCheck()]),
        outcome([LossCheck(patience=None)]),
    )
    assert count == 1
    assert 0 < len(calls) <= 450
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_a_stall_that_ends_is_withdrawn_from_the_findings_and_the_report():
    check, logger = LossCheck(patience=60), JSONLogger()
    with pytest.warns(UserWarning, match="withdraws a finding, because the loss has fallen"):
        found = findings_of(
            Model(MLP(), cross_entropy), parted(110) + classes(90), [check], logger=logger
        )
    assert not found
    first, second = map(
        json.loads, Path(logger.log_dir, "summaries.jsonl").read_text().splitlines()
    )
    assert first["finding"]["kind"] == "stalled_loss"
    assert second["finding"] == {"withdraws": first["text"]}
    assert "The loss stays at" not in write_report(logger.log_dir).read_text()


def test_quiet_steps_read_nothing():
    def reads(steps, callbacks):
        model = Model(MLP(), cross_entropy, partial(torch.optim.SGD, lr=0.1))
        with host_reads() as found:
            findings_of(model, classes(steps), callbacks)
        return len(found)

    assert reads(49, [LossCheck()]) == reads(9, [LossCheck()])


def on_two_ranks():
    from lightning.pytorch.utilities import rank_zero_only

    def sometimes_wrong(m, x, y):
        return F.cross_entropy(m.net(x).tanh() if m.global_rank else m.net(x), y)

    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    data = parted(120, seed=rank_zero_only.rank)
    return [
        findings_of(Model(MLP(), loss), data, [LossCheck(patience=60)], **options)
        for loss in (cross_entropy, sometimes_wrong)
    ]


def test_two_ranks_have_the_same_findings(tmp_path):
    first, second = run_on_ranks(on_two_ranks, 2, tmp_path)
    assert first == second
    assert [finding.kind for [finding] in first] == ["stalled_loss", "wrong_loss_input"]
