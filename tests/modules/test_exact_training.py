"""With SGD, any accumulation and device count give the weights of plain large batches."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ext import LossTerms, MaskedLossModule, ScalarHistory
from lightning_ext._utils.errors import InputError
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedMSELoss
from tests.support.models import Regressor, sgd
from tests.support.trainers import SHARDS_ON_CPU, needs_fsdp2, quiet_trainer, run_on_ranks

CLASS_WEIGHTS = [0.01, 1.0, 7.0]
EPOCHS = 2


@dataclass(frozen=True)
class Case:
    k: int
    weighted: bool = False
    clip: float | None = None
    penalty: float = 0.0
    unsized: bool = False
    later_k: int | None = None
    sharded: bool = False
    learned: bool = False


CASES = [
    *(Case(k) for k in (1, 3, 4)),
    Case(3, weighted=True),
    Case(4, clip=0.05),
    Case(3, penalty=0.1),
    Case(4, unsized=True),
    Case(1, later_k=3),
    Case(1, learned=True),
    Case(3, learned=True, penalty=0.1),
]
SHARDED = [
    *(Case(k, sharded=True) for k in (1, 3, 4)),
    Case(3, weighted=True, unsized=True, later_k=4, sharded=True),
    Case(4, clip=0.05, sharded=True),
    Case(1, learned=True, sharded=True),
]


def micro_batches(rank):
    """Ten, so that the last window is short: some empty, some full, and one empty on all ranks."""
    generator = torch.Generator().manual_seed(rank)
    shares = [[0, 1, 0.05, 0.5, 0, 0, 0.9, 0.1, 1, 0], [0.1, 0, 1, 0, 0, 0.7, 0, 0.02, 0.3, 0.4]]
    batches = []
    for share in shares[rank]:
        mask = torch.rand(4, 9, generator=generator) < share
        target = torch.randint(3, (4, 9), generator=generator).where(mask, 99)
        batches.append((torch.randn(4, 9, 5, generator=generator).double(), target, mask))
    return batches


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Tagger(MaskedLossModule):
    def __init__(self, case):
        weight = torch.tensor(CLASS_WEIGHTS, dtype=torch.float64) if case.weighted else None
        super().__init__(MaskedCrossEntropyLoss(weight), optimizer=sgd())
        torch.manual_seed(0)
        self.case = case
        self.net = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).double()

    def forward(self, x):
        return self.net(x)

    def objective_terms(self, output, target, mask):
        weights = output[..., 0].sigmoid() if self.case.learned else None
        return self.loss.terms(output, target, mask, weights=weights)

    def regularizer(self):
        return self.case.penalty * self.net[0].weight.square().sum() if self.case.penalty else None

    def configure_model(self):
        if self.case.sharded:
            from torch.distributed.fsdp import fully_shard

            for module in (self.net[0], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


def flat(tensors):
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([tensor.detach().flatten() for tensor in whole])


class Gradients(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.parameters = optimizer.param_groups[0]["params"]
        self.seen.append(flat(parameter.grad for parameter in self.parameters))

    def on_train_end(self, trainer, pl_module):
        self.weights = flat(self.parameters)


def train(case, ranks=1):
    recorder = Gradients()
    schedule = [GradientAccumulationScheduler({0: case.k, 1: case.later_k})] if case.later_k else []
    strategy = ModelParallelStrategy(ranks, 1) if case.sharded else "ddp" if ranks > 1 else "auto"
    trainer = quiet_trainer(
        devices=ranks,
        strategy=strategy,
        precision="32-true" if case.sharded else "64-true",
        max_epochs=EPOCHS,
        accumulate_grad_batches=1 if case.later_k else case.k,
        gradient_clip_val=case.clip,
        callbacks=[recorder, *schedule],
        use_distributed_sampler=False,
        limit_val_batches=0,
    )
    batches = micro_batches(trainer.global_rank)
    trainer.fit(Tagger(case), DataLoader(Stream(batches) if case.unsized else batches, None))
    loss = float(trainer.callback_metrics["train/loss_epoch"])
    return recorder.weights, torch.stack(recorder.seen), loss


def train_plainly(case, ranks=1):
    net, seen = Tagger(case).net, []
    optimizer = sgd()(net.parameters())
    weight = torch.tensor(CLASS_WEIGHTS if case.weighted else [1.0] * 3, dtype=torch.float64)
    for k in (case.k, case.later_k or case.k):
        total = count = 0.0
        for start in range(0, 10, k):
            window = [b for rank in range(ranks) for b in micro_batches(rank)[start : start + k]]
            x, target, mask = map(torch.cat, zip(*window, strict=True))
            for parameter in net.parameters():
                parameter.grad = torch.zeros_like(parameter)
            if mask.any():
                loss = F.cross_entropy(net(x[mask]), target[mask], weight)
                share = float(weight[target[mask]].sum())
                if case.learned:
                    output = net(x[mask])
                    shares = output[:, 0].sigmoid()
                    each = F.cross_entropy(output, target[mask], reduction="none")
                    loss, share = each @ shares / shares.sum(), shares.sum().item()
                (loss + case.penalty * net[0].weight.square().sum()).backward()
                total, count = total + loss.item() * share, count + share
            seen.append(flat(parameter.grad for parameter in net.parameters()))
            if case.clip:
                nn.utils.clip_grad_norm_(net.parameters(), case.clip)
            optimizer.step()
    return flat(net.parameters()), torch.stack(seen), total / count


def assert_same(ours, plain):
    torch.testing.assert_close(ours[:2], plain[:2], atol=1e-10, rtol=0)
    assert ours[2] == pytest.approx(plain[2], rel=1e-6)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_process_takes_the_steps_of_large_batches(case):
    assert_same(train(case), train_plainly(case))


def all_cases_on_two_ranks():
    return [train(case, 2) for case in CASES + SHARDED * SHARDS_ON_CPU]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_ranks(all_cases_on_two_ranks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(index, case, marks=[needs_fsdp2] * case.sharded, id=str(case))
        for index, case in enumerate(CASES + SHARDED)
    ],
)
def test_two_ranks_take_the_steps_of_large_batches(two_ranks, index, case):
    for results in two_ranks:
        assert_same(results[index], train_plainly(case, 2))


def regression_batches(shares, rows=8, scale=1.0):
    return [
        (torch.randn(rows, 3), torch.randn(rows, 2) * scale, torch.rand(rows, 2) < share)
        for share in shares
    ]


class PlainMean(LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net, self.optimizer = Regressor().net, optimizer

    def training_step(self, batch, batch_idx):
        return MaskedMSELoss()(self.net(batch[0]), *batch[1:])

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


@pytest.mark.parametrize("k", [1, 4])
def test_a_real_grad_scaler_overflows_no_more_than_with_a_plain_mean(k):
    # Nearly empty windows beside full ones: a divisor carried over from the last would be far off.
    batches = regression_batches(([0.002] * 4 + [1.0] * 4) * 6, rows=512, scale=20.0)
    scales = []
    for cls in (Regressor, PlainMean):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        trainer = quiet_trainer(plugins=[plugin], accumulate_grad_batches=k)
        trainer.fit(cls(optimizer=sgd(0.001)), DataLoader(batches, None))
        scales.append(scaler.get_scale())
    assert 2.0**20 > scales[1] <= scales[0]


def test_steps_with_nothing_to_count_move_no_weight_and_log_no_loss():
    model, history = Regressor(optimizer=sgd()), ScalarHistory()
    before = copy.deepcopy(model.state_dict())
    trainer = quiet_trainer(log_every_n_steps=1, callbacks=[history])
    trainer.fit(model, DataLoader(regression_batches([0, 0]), None))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert history.latest("train/loss") is None
    assert "train/loss_epoch" not in trainer.callback_metrics


def test_the_logged_loss_is_the_whole_windows_mean():
    model, history = Regressor(optimizer=sgd(0.0)), ScalarHistory()
    batches = regression_batches([0.1, 1.0, 0.0, 0.5])
    trainer = quiet_trainer(log_every_n_steps=1, accumulate_grad_batches=4, callbacks=[history])
    trainer.fit(model, DataLoader(batches, None))
    x, target, mask = map(torch.cat, zip(*batches, strict=True))
    expected = F.mse_loss(model(x)[mask], target[mask]).item()
    assert history.latest("train/loss") == pytest.approx(expected, rel=1e-5)


def test_a_training_loss_of_ones_own_is_normalised_too():
    class Doubled(Regressor):
        def training_loss(self, batch):
            terms = super().training_loss(batch)
            return LossTerms(2 * terms.total, terms.count)

    batches, weights = regression_batches([0.1, 1.0, 0.4]), []
    for cls, rate in ((Doubled, 0.1), (Regressor, 0.2)):
        torch.manual_seed(0)
        model = cls(optimizer=sgd(rate))
        quiet_trainer(accumulate_grad_batches=3).fit(model, DataLoader(batches, None))
        weights.append(flat(model.parameters()))
    torch.testing.assert_close(*weights)


def test_lbfgs_trains_on_whole_batches_and_is_refused_with_accumulation():
    loader = DataLoader(regression_batches([0.8]), None)
    model = Regressor(optimizer=torch.optim.LBFGS)
    before = model.training_loss(loader.dataset[0]).mean()
    quiet_trainer().fit(model, loader)
    assert model.training_loss(loader.dataset[0]).mean() < before / 2
    with pytest.raises(ValueError, match="LBFGS"):
        quiet_trainer(accumulate_grad_batches=2).fit(model, loader)


def test_a_strategy_that_accumulates_by_itself_needs_the_counts_ahead():
    class Closed(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    class FromPairs(Regressor):
        def forward_batch(self, batch):
            return super().forward_batch(batch[0])

    trainer = quiet_trainer(strategy=Closed(), accumulate_grad_batches=2)
    with pytest.raises(InputError, match="Closed does not expose accumulated gradients"):
        trainer.fit(FromPairs(), DataLoader([[b] for b in regression_batches([1, 1])], None))


def test_a_compiled_module_trains_alike_and_compiles_nothing_after_its_first_step():
    batches, graphs, counts = regression_batches([0.1, 1, 0, 0.5, 0.9] * 2), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Count(Callback):
        def on_train_batch_end(self, *args):
            counts.append(len(graphs))

    torch.compiler.reset()
    eager = Regressor(optimizer=sgd())
    compiled = torch.compile(copy.deepcopy(eager), backend=backend)
    options = {"accumulate_grad_batches": 3, "max_epochs": 2, "log_every_n_steps": 2}
    with torch._dynamo.config.patch(error_on_recompile=True):
        quiet_trainer(callbacks=[Count()], **options).fit(compiled, DataLoader(batches, None))
    quiet_trainer(**options).fit(eager, DataLoader(batches, None))
    assert counts[0] == counts[-1] > 0
    torch.testing.assert_close(flat(compiled.parameters()), flat(eager.parameters()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": nn.MSELoss()}, "must be a masked loss"),
        ({"loss": MaskedMSELoss(reduction="sum")}, "reduction is 'sum'"),
        ({"optimizer": "sgd"}, "optimizer is 'sgd'"),
        ({"metrics": [len]}, "torchmetrics"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**arguments)


def test_a_batch_of_another_form_says_what_to_override():
    with pytest.raises(ValueError, match=r"The batch is a dict.*override forward_batch"):
        quiet_trainer().fit(Regressor(), DataLoader([{"x": torch.ones(3)}]))


class MasksOnTheDevice(Regressor):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return *batch[:2], batch[0][:, :2] > 0.5


class ConvertsItsMask(Regressor):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return *batch[:2], torch.tensor(batch[2])


class SkipsLargeErrors(Regressor):
    def forward_batch(self, batch):
        output = self(batch[0])
        return output, batch[1], (output - batch[1]).abs() < 1


@pytest.mark.parametrize("cls", [MasksOnTheDevice, SkipsLargeErrors, ConvertsItsMask])
def test_one_loss_is_exact_though_its_count_cannot_be_known_from_the_batches(cls):
    batches, weights = regression_batches([0.1, 1.0, 0.0, 0.4]), []
    whole = [tuple(map(torch.cat, zip(*batches, strict=True)))]
    for data in (batches, whole):
        torch.manual_seed(0)
        model = cls(optimizer=sgd())
        if cls is ConvertsItsMask:
            data = [(*batch[:2], batch[2].tolist()) for batch in data]
        quiet_trainer(accumulate_grad_batches=4).fit(model, DataLoader(data, None))
        weights.append(flat(model.parameters()))
    torch.testing.assert_close(*weights)
