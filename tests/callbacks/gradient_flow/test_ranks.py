import warnings

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, GradientFlowWarning
from tests.callbacks.gradient_flow.models import Net, batches, blamed_line, names
from tests.support.trainers import SHARDS_ON_CPU, needs_fsdp2, quiet_trainer, run_on_ranks

TOLERANT = "ddp_find_unused_parameters_true"


def detach(x):
    return x.detach()  # here


def nan_on_rank_one(x):
    return x if torch.distributed.get_rank() == 0 else (-x.abs()).log()  # here


class CutsLater(Net):
    def features(self, x):
        return self.body(x).detach() if self.global_step == 4 else self.body(x)


class Sharded(Net):
    def validation_step(self, batch):
        self(batch[0])  # which leaves gathered copies where the shards were

    def val_dataloader(self):
        return torch.utils.data.DataLoader(batches(1), batch_size=None)

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def one_shard_is_zero():
    model = Sharded()
    model.body = nn.Sequential(nn.Linear(8, 8))
    model.neck.function = lambda x: x * (torch.arange(8) < 4)
    return model


def run(model, strategy, on_finding="warn"):
    check = GradientFlowCheck(on_finding)
    trainer = quiet_trainer(callbacks=[check], devices=2, strategy=strategy, num_sanity_val_steps=1)
    error = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, iter(batches(9)))
        except RuntimeError as raised:
            error = f"{type(raised).__name__}: {raised}"
    warned = sum(w.category is GradientFlowWarning for w in caught)
    return {
        "findings": check.findings,
        "error": error,
        "step": trainer.global_step,
        "warned": warned,
    }


def cases():
    def on_rank_one(x):
        return x.detach() if torch.distributed.get_rank() else x

    sharded = {}
    if SHARDS_ON_CPU:
        sharded["healthy shards"] = run(one_shard_is_zero(), ModelParallelStrategy(2, 1))
        sharded["sharded"] = run(Sharded(neck=detach), ModelParallelStrategy(2, 1))
    return sharded | {
        "healthy": run(Net(), "ddp"),
        "used on one rank": run(Net(neck=on_rank_one), TOLERANT),
        "stop": run(Net(neck=detach), TOLERANT, "stop"),
        "raise": run(Net(neck=nan_on_rank_one), "ddp", "raise"),
        "unused": run(Net(neck=detach), "ddp"),
        "unused later": run(CutsLater(), "ddp"),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(cases, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "case", ["healthy", "used on one rank", pytest.param("healthy shards", marks=needs_fsdp2)]
)
def test_no_false_alarm(ranks, case):
    for rank in ranks:
        assert rank[case] == {"findings": [], "error": "", "step": 9, "warned": 0}


def test_stop_acts_on_all_ranks_and_warns_on_one(ranks):
    assert [(r["stop"]["step"], r["stop"]["warned"]) for r in ranks] == [(5, 1), (5, 0)]
    assert ranks[0]["stop"]["findings"] == ranks[1]["stop"]["findings"]


def test_every_rank_raises_with_the_line_that_only_one_rank_ran(ranks):
    for rank in ranks:
        [finding] = rank["raise"]["findings"]
        assert rank["raise"]["error"].startswith("GradientFlowError")
        assert (finding.file, finding.line) == blamed_line(nan_on_rank_one)


@pytest.mark.parametrize("case", ["unused", "unused later"])
def test_unused_parameters_are_named_before_ddp_raises(ranks, case):
    for rank in ranks:
        [finding] = rank[case]["findings"]
        assert finding.parameters == names(Net(), "body")
        assert finding.line == (blamed_line(detach)[1] if case == "unused" else None)
        assert "find_unused_parameters" in rank[case]["error"]
        assert rank[case]["warned"] == 1


@needs_fsdp2
def test_a_sharded_model_gives_the_parameters(ranks):
    for rank in ranks:
        [finding] = rank["sharded"]["findings"]
        assert finding.parameters == names(Net(), "body")
        assert "sharded" in finding.message
