"""How often the host waits for the device."""

import pytest
import torch
import transformers
from torchmetrics import MeanAbsoluteError

from lightning_ext import (
    GradientFlowCheck,
    HistogramSummary,
    MovingAverageSummary,
    PerColumn,
    StepGuard,
)
from lightning_ext.encoders import PretrainedEncoder, _pretrained
from tests.gpu.setups import SETUPS

pytestmark = pytest.mark.gpu

TAKES_FULL_MASKS = int(transformers.__version__.split(".")[0]) >= 5
VALIDATION_WAITS = {"regressor": 3, "two heads": 0}  # and 1 for a classifier


@pytest.mark.parametrize("name", SETUPS)
def test_a_quiet_step_never_waits_and_a_validation_batch_hardly(name, gpu):
    if name == "pretrained" and not TAKES_FULL_MASKS:
        pytest.skip("this transformers reads the mask")
    callbacks = [MovingAverageSummary(), HistogramSummary(), GradientFlowCheck(first_n_steps=1)]
    training, validation = gpu.waits_in_fit(
        *SETUPS[name](32), callbacks=callbacks, accumulate_grad_batches=2, limit_val_batches=4
    )
    assert training[4:] == [0] * 3
    assert validation[1:] == [VALIDATION_WAITS.get(name, 1)] * 2


@pytest.mark.parametrize("name", ["default", "bilstm", "transformer"])
def test_nor_does_a_step_wait_in_bfloat16(name, cuda):
    training, _ = cuda.waits_in_fit(*SETUPS[name](32), precision="bf16-mixed")
    assert training[2:] == [0] * 5


def test_more_columns_take_no_more_waits(gpu):
    metric, values = PerColumn(MeanAbsoluteError()), torch.randn(8, 20).to(gpu.device)
    metric.to(gpu.device).update(values, values)
    with gpu.counting_waits() as waits:
        metric.update(values, values)
    assert waits() == 1


@pytest.mark.skipif(not TAKES_FULL_MASKS, reason="this transformers reads the mask")
@pytest.mark.parametrize("kind", _pretrained._PLAIN_ATTENTION)
def test_a_pretrained_encoder_gives_the_cpus_features_without_a_wait(kind, gpu):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    encoder = PretrainedEncoder(kind, architecture=config.to_json_string(use_diff=False)).eval()
    batch = torch.randint(2, 9, (2, 5)), torch.tensor([5, 2])
    expected = encoder(*batch).detach()
    encoder, batch = encoder.to(gpu.device), [part.to(gpu.device) for part in batch]
    with gpu.counting_waits() as waits:
        found = encoder(*batch)
    assert waits() == 0
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-4)


def test_the_guard_waits_once_a_step(gpu):
    training, _ = gpu.waits_in_fit(*SETUPS["bilstm"](32), callbacks=[StepGuard()])
    assert training[2:] == [1] * 5
