import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st

from lightning_ext._utils.errors import InputError
from lightning_ext.stats import _host, histogram, histograms
from lightning_ext.stats._measure import describe, measure
from lightning_ext.stats._sample import Sample
from tests.stats.cases import AWKWARD, FLOATS, assert_describes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse:UserWarning")


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_tensors_are_counted_exactly_and_left_unchanged(case, path):
    tensor = AWKWARD[case]()
    before = tensor.to_dense().double().clone()
    assert_describes(histogram(tensor), tensor)
    torch.testing.assert_close(tensor.to_dense().double(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
@pytest.mark.parametrize("bins", [1, 7, 64, 256, 40_000])
def test_edges_and_counts_are_numpys(dtype, bins, path):
    tensor = (torch.randn(400) * 30).to(dtype)
    counts, edges = np.histogram(tensor.double().numpy(), bins)
    found = histogram(tensor, bins)
    assert found.edges.tolist() == edges.tolist()
    assert found.counts.tolist() == counts.tolist()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(width=32), max_size=30), st.integers(1, 70))
def test_values_on_and_beside_every_edge_fall_in_the_right_bin(path, values, bins):
    tensor = torch.tensor(values)
    edges = torch.from_numpy(histogram(tensor, bins).edges).float()
    beside = [edges[1:-1].nextafter(edges[end]) for end in (0, -1)]
    tensor = torch.cat([tensor, edges[1:-1], *beside])
    assert_describes(histogram(tensor, bins), tensor, bins)


def test_tensors_binned_together_come_out_as_they_do_alone(path):
    tensors = {name: make() for name, make in AWKWARD.items()}
    tensors |= {f"layer {i}": torch.randn(i % 3 + 1, 8) * 10.0**i for i in range(-9, 9)}
    found = histograms(tensors)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert_describes(found[name], tensor)


def test_more_small_tensors_than_fit_one_pack_are_all_counted():
    tensors = {str(i): torch.randn(5000 + i) + i for i in range(30)}
    for name, found in histograms(tensors).items():
        assert_describes(found, tensors[name])


def test_a_bin_counts_past_float32s_last_integer():
    tensor = torch.tensor([0.0] * 16 + [1.0]).expand(2**20 + 1, 17)
    assert histogram(tensor, 2).counts.tolist() == [2**24 + 16, 2**20 + 1]


@pytest.mark.parametrize("make", [torch.randn, lambda n: torch.randn(n).clamp(-0.3, 0.3)])
def test_ordinary_large_tensors_take_the_fast_path_in_little_memory(make, monkeypatch):
    tensor = make(2_000_000)
    monkeypatch.delattr(_host, "_by_sorting")
    tracemalloc.start()
    found = histogram(tensor)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * 2**20  # one piece in float64, and its bin numbers
    assert_describes(found, tensor)


@pytest.mark.parametrize("shape", [(), (6,), (6, 5), (6, 5, 4)])
def test_masked_values_leave_no_trace(shape, path):
    tensor, mask = torch.randn(6, 5, 4), torch.rand(shape) > 0.4
    tensor[~mask] = torch.nan
    tensor[0, 0, 0] = torch.inf
    assert_describes(histogram(tensor, mask=mask.float()), tensor[mask])


def test_pooled_parts_are_counted_as_one_tensor(path):
    parts = [torch.randn(40), torch.randn(40) * 3, torch.arange(7), torch.eye(3).to_sparse()]
    sample = Sample()
    for part in parts:
        sample.add(part)
    whole = torch.cat([part.to_dense().flatten().float() for part in parts])
    assert_describes(measure({"all": sample}, 64)["all"], whole)


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_the_log_scale_bins_magnitudes_and_keeps_statistics_of_the_values(layout, path):
    tensor = torch.tensor([0.0, -4e-6, 4e-4, 4.0, 400.0])
    shown, plain = describe({"x": Sample().add(layout(tensor))}, 3, "log", divisor=4)
    assert shown["x"].edges[[0, -1]] == pytest.approx([-6, 2])
    assert shown["x"].counts.tolist() == [2, 0, 2]
    assert_describes(plain["x"], tensor / 4, 3)


def test_complex_values_count_by_magnitude(path):
    found = histogram(torch.tensor([3 + 4j, 1j]))
    assert (found.min, found.max, found.norm) == (1, 5, pytest.approx(26**0.5))


def test_zero_share_is_of_all_values():
    assert histogram(torch.tensor([0, 0, 1, torch.nan])).zero_share == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor": [1.0]}, "is a list, but must be a tensor"),
        ({"bins": 0}, "bins is 0"),
        ({"mask": torch.ones(3)}, r"\(3,\).*\(2, 3\)"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        histogram(**{"tensor": torch.ones(2, 3)} | arguments)
