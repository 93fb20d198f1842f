"""All ranks decide alike, and running a step again never waits for another rank."""

import math

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_ext import StepGuard
from tests.callbacks.step_guard.models import (
    BAD_BATCH,
    BAD_ROW,
    Fragile,
    TwoSteps,
    assert_identical,
    batches,
    without_window,
)
from tests.support.trainers import SHARDS_ON_CPU, quiet_trainer, run_on_ranks


class Gathering(Fragile):
    def training_step(self, batch, batch_idx):
        self.log("rows", 8.0, sync_dist=True)
        return self.loss(batch) + self.all_gather(batch["gap"].mean()).mean()


class Waiting(Fragile):
    def training_step(self, batch, batch_idx):
        torch.distributed.all_reduce(torch.ones(1))
        return self.loss(batch)


class Sharded(Fragile):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.body, self.scores, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


CASES = {
    "forward": (Fragile, {"x": math.nan}, {"accumulate_grad_batches": 2}),
    "backward": (Fragile, {"gap": 0.0}, {"gradient_clip_val": 0.1}),
    "by hand": (TwoSteps, {"size": -1.0}, {"strategy": "ddp_find_unused_parameters_true"}),
    "gathering": (Gathering, {"size": -1.0}, {}),
    "waiting": (Waiting, {"x": math.nan}, {}),
    **({"sharded": (Sharded, {"x": math.nan}, {})} if SHARDS_ON_CPU else {}),
}


def fit(cls, data, callbacks, options):
    model = cls()
    strategy = ModelParallelStrategy(2, 1) if cls is Sharded else "ddp"
    options = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False} | options
    quiet_trainer(callbacks=callbacks, **options).fit(model, DataLoader(data, batch_size=None))
    return {k: v.to_local() if hasattr(v, "to_local") else v for k, v in model.state_dict().items()}


def all_cases():
    from lightning.pytorch.utilities import rank_zero_only

    rank, results = rank_zero_only.rank, {}
    for name, (cls, planted, options) in CASES.items():
        data, guard = batches(seed=rank, **planted if rank else {}), StepGuard()
        clean = without_window(data, options.get("accumulate_grad_batches", 1))
        states = fit(cls, data, [guard], options), fit(cls, clean, [], options)
        results[name] = *states, guard.incidents
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(all_cases, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES)
def test_a_bad_row_on_one_rank_is_skipped_on_both(ranks, case):
    for results in ranks:
        assert_identical(*results[case][:2])
    [incident] = ranks[0][case][2]
    assert ranks[1][case][2] == [incident]
    assert (incident.rank, incident.batch_idx) == (1, BAD_BATCH)
    assert incident.path.exists()
    if case in ("waiting", "sharded"):
        assert "NaN or inf is in `batch['x']`" in incident.message
        assert ("needs the other ranks" if case == "waiting" else "is sharded") in incident.message
    else:
        assert incident.rows == [BAD_ROW]
        assert incident.line
