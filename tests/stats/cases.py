"""Tensors that are hard to count, and what NumPy makes of them."""

import math

import numpy as np
import pytest
import torch


def assert_describes(found, tensor, bins=64):
    values = tensor.to_dense().double().flatten().numpy()
    finite = values[np.isfinite(values)]
    assert found.edges.shape == (bins + 1,)
    assert np.isfinite(found.edges).all()
    assert (found.edges[1:] > found.edges[:-1]).all()
    assert found.counts.dtype == np.int64
    assert found.counts.tolist() == np.histogram(finite, found.edges)[0].tolist()
    assert found.count == len(finite)
    specials = [np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum()]
    assert [found.nan_count, found.inf_count, found.zero_count] == specials
    if not len(finite):
        assert all(map(math.isnan, (found.min, found.max, found.mean, found.rms)))
        return
    assert (found.min, found.max) == (finite.min(), finite.max())
    if (peak := np.abs(finite).max()) < 1e150:
        assert found.mean == pytest.approx(finite.mean(), abs=1e-6 * peak)
        assert found.rms == pytest.approx(np.sqrt(np.square(finite).mean()), rel=1e-5, abs=1e-160)


def extremes(dtype):
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return torch.tensor([limits.min, 0, 1, limits.max], dtype=dtype)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
AWKWARD = {
    "empty": lambda: torch.empty(0, 3),
    "0-dim": lambda: torch.tensor(2.5),
    "zeros": lambda: torch.zeros(200),
    "negative zero": lambda: torch.tensor([-0.0, 0.0, -1.0, 1.0]),
    "tiny constant": lambda: torch.full((200,), 1e-30),
    "huge constant": lambda: torch.full((200,), 1e16),
    "constant at float32's limit": lambda: extremes(torch.float32)[-1:],
    "constant at float64's maximum": lambda: extremes(torch.float64)[-1:],
    "constant at float64's minimum": lambda: extremes(torch.float64)[:1],
    "an edge at zero": lambda: torch.tensor([-0.3, -0.15, -1e-45, 0.0, 1e-45, 0.15, 0.3]),
    "neighbours": lambda: torch.tensor([1.0, 1.0 + 2**-23]),
    "float64 neighbours": lambda: torch.tensor([1.0, 1.0 + 2**-52], dtype=torch.float64),
    "subnormal": lambda: torch.tensor([0.0, 1e-45, 3e-44]),
    "all NaN": lambda: torch.full((200,), torch.nan),
    "only inf": lambda: torch.tensor([torch.inf, -torch.inf]),
    "with inf": lambda: torch.cat([torch.randn(300), torch.tensor([1, -1, 0]) / 0]),
    "bool": lambda: torch.rand(300) > 0.3,
    "past float32's integers": lambda: torch.arange(300) + 2**40,
    "sparse": lambda: torch.randn(20, 20).relu().to_sparse(),
    "sparse rows, repeated": lambda: torch.sparse_coo_tensor(
        [[1, 1, 4]], torch.randn(3, 5), (9, 5)
    ),
    "sparse, all zero": lambda: torch.zeros(4, 4).to_sparse(),
    "CSR": lambda: torch.randn(20, 20).relu().to_sparse_csr(),
    "transposed": lambda: torch.randn(3, 200, 2).transpose(0, 1),
    "strided": lambda: torch.randn(3, 500)[:, ::2],
    "expanded": lambda: torch.randn(5).expand(100, 5),
    "float8": lambda: torch.randn(300).to(torch.float8_e4m3fn),
} | {f"limits of {dtype}": lambda dtype=dtype: extremes(dtype) for dtype in FLOATS + INTEGERS}
