"""These tests run on CUDA, or with ``--simulate`` on the simulated device.

They need only torch, Lightning, torchmetrics, tokenizers, transformers and pytest.
"""

import os
from unittest.mock import Mock

import pytest
import torch

from tests.support.accelerator import Cuda, Simulated

# Deterministic algorithms need it, and cuBLAS reads it once, before a Trainer could set it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """The device, with float32 as exact as the CPU's."""
    if request.config.option.simulate:
        # transformers would look for the device's own kernels, and refuse its name.
        monkeypatch.setattr("transformers.modeling_utils.kernelize", Mock(), raising=False)
        yield Simulated()
    elif torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield Cuda()
    else:
        pytest.skip("needs a CUDA device, or --simulate")
    torch.use_deterministic_algorithms(False)  # which a Trainer leaves on


@pytest.fixture
def cuda(gpu):
    """For what cannot be simulated."""
    if not gpu.is_real:
        pytest.skip("needs a real device")
    return gpu
