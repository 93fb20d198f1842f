import numpy as np
import pytest
import torch

from lightning_ext.stats import _device, _sample, histogram, histograms
from lightning_ext.stats._average import Averages, total_and_count
from lightning_ext.stats._histogram import equal_edges
from lightning_ext.stats._sample import Pool, Sample
from tests.stats.test_histogram import AWKWARD, assert_describes
from tests.support.devices import StrictDevice, host_reads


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_counting_stays_on_the_device_with_no_float64(dtype, masked):
    mask = torch.ones(5, dtype=torch.bool) if masked else None
    with StrictDevice():
        sample = Sample()
        for shape in [(5, 3), (5, 3), (5, 7)]:
            sample.add(torch.empty(shape, dtype=dtype, device="meta"), mask)
        shapes = []
        for rows, block in _device.blocks(sample.parts, None):
            ones = np.ones(len(rows))
            tallies = _device.block_tally(block, equal_edges(-ones, ones, 8), ones)
            shapes.append([tuple(t.shape) for t in (_device.block_range(block), *tallies)])
    assert shapes == [[(2, 2), (2, 11), (2, 2)], [(1, 2), (1, 11), (1, 2)]]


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


@pytest.mark.gpu
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tensors_are_counted_exactly_on_cuda(case):
    tensor = AWKWARD[case]()
    assert_describes(histogram(tensor.cuda()), tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_large_tensors_are_counted_exactly_on_cuda(dtype):
    tensor = torch.randn(2**24 + 5).to(dtype)
    assert_describes(histogram(tensor.cuda()), tensor)
