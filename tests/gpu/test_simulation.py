"""The simulated device refuses what a GPU would, or the other tests would prove nothing."""

import pytest
import torch

from lightning_ext.encoders import RNNEncoder

pytestmark = pytest.mark.gpu


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=gpu.device) + torch.ones(2)


def test_an_rnn_has_no_backward_pass_in_eval_mode(gpu):
    encoder = RNNEncoder(hidden_size=2)
    encoder.build(2)
    features = encoder.to(gpu.device).eval()(torch.ones(1, 3, 2, device=gpu.device), [2])
    with pytest.raises(RuntimeError, match="training mode"):
        features.sum().backward()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        torch.Tensor.nonzero,
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_wait_is_noticed(wait, gpu):
    values = torch.ones(2, device=gpu.device)
    with gpu.counting_waits() as waits:
        wait(values)
    assert waits() == 1


def test_float64_and_a_cpu_tensor_in_a_collective_are_refused(gpu):
    if gpu.is_real:
        pytest.skip("CUDA has float64, and NCCL has a test of its own")
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device=gpu.device).double()
    with pytest.raises(RuntimeError, match="CPU tensor"):
        gpu.trainer().strategy.reduce(torch.ones(2))
