import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ext.stats import _sample, histogram, histograms
from lightning_ext.stats._average import Averages, total_and_count
from lightning_ext.stats._measure import measure
from lightning_ext.stats._sample import Pool
from tests.stats.cases import assert_describes
from tests.support.devices import StrictDevice, Work, host_reads


@pytest.fixture
def accelerator_path(monkeypatch):
    monkeypatch.setattr(_sample, "on_host", lambda tensor: False)


def test_host_reads_do_not_grow_with_the_number_of_tensors(accelerator_path):
    def reads_for(count):
        tensors = {str(i): torch.randn(i // 2 + 1) for i in range(count)}
        with host_reads() as reads:
            histograms(tensors)
        return reads

    assert reads_for(2) == reads_for(60)


def test_noting_a_moving_average_stays_on_the_device():
    value, mask = torch.empty(4, 3, device="meta", dtype=torch.float16), torch.ones(4)
    with StrictDevice():
        total, count = total_and_count(value, mask)
        Averages(None, None).note("x", 0, total, count)
    assert (total.device.type, total.dtype, count.device.type) == ("meta", torch.float32, "meta")


def test_a_pool_moves_copies_to_the_host_only_past_its_budget(accelerator_path, monkeypatch):
    monkeypatch.setattr(_sample, "DEVICE_BUDGET", 100)
    pool = Pool()
    with host_reads() as reads:
        for _ in range(3):
            pool.add("x", torch.ones(10), None)
    assert reads == ["cpu"]
    assert len(pool.samples["x"].parts) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
def test_a_pool_holds_no_more_than_its_budget_of_masked_values(dtype, monkeypatch):
    monkeypatch.setattr(_sample, "DEVICE_BUDGET", 4 << 20)
    pool, mask = Pool(), torch.ones(32, 512, dtype=torch.bool, device="meta")
    with Work():
        for layer in range(20):
            pool.add(str(layer), torch.empty(32, 512, 16, dtype=dtype, device="meta"), mask)
    parts = [part for sample in pool.samples.values() for part in sample.parts]
    assert sum(part.nbytes for part in parts if part.is_meta) == _sample.DEVICE_BUDGET


def test_no_counter_gets_many_additions_when_most_values_share_a_bin(accelerator_path):
    busiest = []

    class Additions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.scatter_add_.default:
                busiest.append(int(result.max()))
            return result

    gradient = torch.randn(1_000_003) * (torch.rand(1_000_003) < 0.02)
    with Additions():
        found = histogram(gradient)
    assert found.counts.max() > 980_000
    assert max(busiest) < 512


@pytest.mark.parametrize("failing", ["aminmax", "searchsorted", "clone"])
def test_a_full_device_costs_a_warning_and_no_count(failing, accelerator_path):
    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__.startswith(failing) and not failed:
                failed.append(func)
                raise torch.OutOfMemoryError
            return func(*args, **kwargs or {})

    tensor, pool, failed = torch.randn(300), Pool(), []
    with pytest.warns(UserWarning, match="no memory left"), Full():  # noqa: PT031
        pool.add("x", tensor, None)
        found = measure(pool.samples, 64)["x"]
    assert_describes(found, tensor)
