"""Several losses, and a plain module with the callback, take the steps of one large batch."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_ext import ExactAccumulation, InputError, LossTerms, MaskedLossModule
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedHuberLoss, MaskedL1Loss
from tests.modules.test_exact_training import Stream, flat
from tests.support.models import sgd
from tests.support.trainers import SHARDS_ON_CPU, needs_fsdp2, quiet_trainer, run_on_ranks

CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 7.0], dtype=torch.float64)
COLUMN_WEIGHTS = torch.tensor([1.0, 3.0], dtype=torch.float64)
WEIGHTS = {"kind": 0.3, "rare": 2.0}


@dataclass(frozen=True)
class Case:
    k: int
    clip: float | None = None
    unsized: bool = False
    workers: int = 0
    limit: int | None = None
    later_k: int | None = None
    sharded: bool = False
    learned: bool = False


CASES = [
    *(Case(k) for k in (1, 3, 4)),
    Case(4, clip=0.05),
    Case(4, unsized=True),
    Case(3, unsized=True, limit=7),
    Case(3, workers=1),
    Case(4, limit=6),
    Case(1, later_k=3),
    Case(3, learned=True),
]
SHARDED = [
    *(Case(k, sharded=True) for k in (1, 3, 4)),
    Case(3, unsized=True, later_k=4, clip=0.05, sharded=True),
]


def micro_batches(rank):
    """Ten, with about 70, 4 and 0.5 targets each. The rare head has none in batches 3 to 7."""
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for index in range(10):
        x, dense, rare = (torch.randn(4, 9, n, generator=generator).double() for n in (5, 2, 1))
        kind = torch.randint(3, (4,), generator=generator)
        kind[index % 4] = -100
        known = torch.rand(4, 9, generator=generator) < (index % 3) / 2
        rare = rare[:, 0, 0].where(torch.rand(4, generator=generator) < 0.3, torch.nan)
        target = {"dense": dense, "kind": kind} | ({} if 3 <= index < 8 else {"rare": rare})
        batches.append((x, target, {"dense": known}))
    return batches


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 6), nn.Tanh())
        self.dense, self.kind, self.rare = (nn.Linear(6, n) for n in (2, 3, 1))
        self.double()

    def forward(self, x):
        features = self.body(x)
        pooled = features.mean(1)
        heads = self.dense(features), self.kind(pooled), self.rare(pooled).sum(1)
        return dict(zip(("dense", "kind", "rare"), heads, strict=True))


def shard(module, net):
    if module.case.sharded:
        from torch.distributed.fsdp import fully_shard

        for part in (net.body, net):
            fully_shard(part, mesh=module.device_mesh["data_parallel"])


class ThreeLosses(MaskedLossModule):
    def __init__(self, case):
        losses = {
            "dense": MaskedHuberLoss(column_weights=COLUMN_WEIGHTS),
            "kind": MaskedCrossEntropyLoss(CLASS_WEIGHTS),
            "rare": MaskedL1Loss(),
        }
        weights = WEIGHTS | ({"rare": "learned"} if case.learned else {})
        super().__init__(losses, loss_weights=weights, optimizer=sgd())
        self.case, self.net = case, Heads()
        self.double()

    def forward(self, x):
        return self.net(x)

    def configure_model(self):
        shard(self, self.net)


def dense_mean(output, target, known):
    """As people write it: NaN, in its value and in its gradient, if nothing is known."""
    return ((output["dense"] - target["dense"]).square().sum(2) * known).sum() / known.sum()


class PlainModule(LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.net = case, Heads()

    def training_step(self, batch):
        output = self.net(batch[0])
        unused = 0 * (output["kind"].sum() + output["rare"].sum())  # which DDP would refuse
        return dense_mean(output, batch[1], batch[2]["dense"]) + unused

    def configure_optimizers(self):
        return sgd()(self.parameters())

    def configure_model(self):
        shard(self, self.net)


def train(cls, case, ranks=1, **options):
    found = []
    callbacks = [
        LambdaCallback(
            on_train_end=lambda t, _: found.append(flat(t.optimizers[0].param_groups[0]["params"]))
        )
    ]
    if issubclass(cls, PlainModule):
        callbacks.append(ExactAccumulation(lambda batch: batch[2]["dense"].sum()))
    if case.later_k:
        callbacks.append(GradientAccumulationScheduler({0: case.k, 1: case.later_k}))
    strategy = ModelParallelStrategy(ranks, 1) if case.sharded else "ddp" if ranks > 1 else "auto"
    trainer = quiet_trainer(
        devices=ranks,
        max_epochs=2,
        accumulate_grad_batches=1 if case.later_k else case.k,
        gradient_clip_val=case.clip,
        limit_train_batches=case.limit,
        limit_val_batches=0,
        callbacks=callbacks,
        use_distributed_sampler=False,
        **{"strategy": strategy} | options,
    )
    batches = micro_batches(trainer.global_rank)
    data = Stream(batches) if case.unsized else batches
    trainer.fit(cls(case), DataLoader(data, None, num_workers=case.workers))
    return found[0]


def large_batch_loss(cls, net, window, log_variance):
    def joined(part, name):
        return torch.cat([batch[part][name] for batch in window])

    output, known = net(torch.cat([batch[0] for batch in window])), joined(2, "dense")
    target = {name: joined(1, name) for name in ("dense", "kind")}
    loss = 0 * sum(parameter.sum() for parameter in net.parameters())
    if issubclass(cls, PlainModule):
        return loss + dense_mean(output, target, known) if known.any() else loss
    if known.any():
        errors = F.huber_loss(output["dense"][known], target["dense"][known], reduction="none")
        loss = loss + errors.mean(0) @ COLUMN_WEIGHTS / COLUMN_WEIGHTS.sum()
    loss = loss + WEIGHTS["kind"] * F.cross_entropy(output["kind"], target["kind"], CLASS_WEIGHTS)
    rare = torch.cat([batch[1].get("rare", torch.full((4,), torch.nan)) for batch in window])
    if (given := ~rare.isnan()).any():
        error = F.l1_loss(output["rare"][given], rare[given])
        if log_variance is None:
            return loss + WEIGHTS["rare"] * error
        return loss + (error / log_variance.exp() + log_variance).sum()
    return loss


def train_plainly(cls, case, ranks=1):
    net, length = Heads(), case.limit or 10
    learned = case.learned and cls is ThreeLosses
    log_variance = torch.zeros(1, dtype=torch.float64, requires_grad=True) if learned else None
    parameters = [log_variance] * learned + list(net.parameters())
    optimizer = sgd()(parameters)
    for k in (case.k, case.later_k or case.k):
        for start in range(0, length, k):
            window = [b for r in range(ranks) for b in micro_batches(r)[:length][start : start + k]]
            optimizer.zero_grad()
            large_batch_loss(cls, net, window, log_variance).backward()
            if case.clip:
                nn.utils.clip_grad_norm_(parameters, case.clip)
            optimizer.step()
    return flat(parameters)


def assert_same(ours, plain):
    assert (plain[-1] - flat(Heads().parameters())[-1]).abs() < 1  # and is not NaN
    torch.testing.assert_close(ours, plain, atol=1e-10, rtol=0)


MODELS = [ThreeLosses, PlainModule]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("cls", MODELS)
def test_one_process(cls, case):
    assert_same(train(cls, case), train_plainly(cls, case))


def all_cases_on_two_ranks():
    cases = CASES + SHARDED * SHARDS_ON_CPU
    results = {(cls.__name__, str(case)): train(cls, case, 2) for cls in MODELS for case in cases}
    reduce, calls = torch.distributed.all_reduce, []
    torch.distributed.all_reduce = lambda *args, **kwargs: (
        calls.append(1) or reduce(*args, **kwargs)
    )
    for cls in MODELS:
        for limit in (4, 8):
            train(cls, Case(4, limit=limit), 2)
            results[cls.__name__, limit] = len(calls)
            calls.clear()
    return results


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_ranks(all_cases_on_two_ranks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[needs_fsdp2] * case.sharded) for case in CASES + SHARDED],
    ids=str,
)
@pytest.mark.parametrize("cls", MODELS)
def test_two_ranks(two_ranks, cls, case):
    for results in two_ranks:
        assert_same(results[cls.__name__, str(case)], train_plainly(cls, case, 2))


def test_a_window_takes_one_all_reduce_for_its_counts_and_the_base_one_for_its_log(two_ranks):
    for name, expected in (("PlainModule", 1), ("ThreeLosses", 2)):
        assert two_ranks[0][name, 8] - two_ranks[0][name, 4] == 2 * expected  # in two epochs


class DeepSpeedStrategy(SingleDeviceStrategy):
    """Acts as that one does: it accumulates by itself, and divides by the window's size again."""

    handles_gradient_accumulation = True

    def backward(self, loss, *args, **kwargs):
        size = self.lightning_module.trainer.accumulate_grad_batches
        self.precision_plugin.backward = lambda loss, *_: (loss / size).backward()
        return super().backward(loss, *args, **kwargs)

    def optimizer_step(self, optimizer, closure, *args, **kwargs):
        if self.lightning_module.trainer.fit_loop._should_accumulate():
            return closure()
        return super().optimizer_step(optimizer, closure, *args, **kwargs)


@pytest.mark.parametrize("cls", MODELS)
def test_a_strategy_that_keeps_its_gradients_is_exact_too(cls):
    case = Case(4, limit=8)
    assert_same(train(cls, case, strategy=DeepSpeedStrategy()), train_plainly(cls, case))
    with pytest.raises(InputError, match="run on into the next epoch"):
        train(cls, Case(4), strategy=DeepSpeedStrategy())


class OwnBatches(ThreeLosses):
    def forward_batch(self, batch):
        return super().forward_batch(batch[0])


class Wraps(OwnBatches):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch]


class OwnObjective(ThreeLosses):
    def objective_terms(self, output, target, mask):
        terms = super().objective_terms(output, target, mask)
        return terms | {"kind": LossTerms(terms["kind"].total, 1)}


def test_counts_that_cannot_be_known_ahead_are_refused_before_any_update():
    assert_same(train(Wraps, Case(1)), train_plainly(ThreeLosses, Case(1)))
    assert_same(train(Wraps, Case(3)), train_plainly(ThreeLosses, Case(3)))
    for cls, batches, message in (
        (OwnBatches, [[batch] for batch in micro_batches(0)], "Override loss_counts"),
        (OwnObjective, micro_batches(0), "are not those"),
    ):
        model, trainer = cls(Case(3)), quiet_trainer(accumulate_grad_batches=3)
        with pytest.raises(InputError, match=message):
            trainer.fit(model, DataLoader(batches, None))
        assert torch.equal(flat(model.parameters()), flat(Heads().parameters()))


def test_own_counts_make_batches_of_another_form_exact():
    class Counts(OwnBatches):
        def loss_counts(self, batch):
            return super().loss_counts(batch[0])

    weights = []
    for cls, batches in (ThreeLosses, micro_batches(0)), (Counts, [[b] for b in micro_batches(0)]):
        model = cls(Case(3))
        quiet_trainer(accumulate_grad_batches=3).fit(model, DataLoader(batches, None))
        weights.append(flat(model.parameters()))
    assert torch.equal(*weights)
