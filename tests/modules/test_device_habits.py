"""What would stall or break a GPU, caught on a CPU."""

import contextlib

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_ext import (
    GradientFlowCheck,
    HistogramSummary,
    MovingAverageSummary,
    SequenceClassifier,
    TextClassificationData,
    TokenClassifier,
)
from lightning_ext.encoders import _recurrence, _rnn
from tests.support.devices import StrictDevice, as_if_on_accelerator, host_reads
from tests.support.models import ENCODERS, labelled_texts, sgd
from tests.support.trainers import quiet_trainer

META = torch.device("meta")


def fit_watching_quiet_steps(model, watch, **options):
    """Run ``watch`` around steps 8 to 10, which log and check nothing."""
    stack, watched = contextlib.ExitStack(), []

    def start(trainer, module, batch, batch_idx):
        if batch_idx == 16:
            watched.append(stack.enter_context(watch()))
        if batch_idx == 22:
            stack.close()

    callbacks = [MovingAverageSummary(), HistogramSummary(), GradientFlowCheck()]
    callbacks.append(LambdaCallback(on_train_batch_start=start))
    with stack:
        trainer = quiet_trainer(callbacks=callbacks, accumulate_grad_batches=2, **options)
        trainer.fit(model, TextClassificationData(labelled_texts(), batch_size=4))
    return watched[0]


@pytest.mark.parametrize("name", ["default", "bag", "transformer"])
def test_a_step_that_logs_nothing_reads_nothing_on_the_host(name):
    model = SequenceClassifier(ENCODERS.get(name, lambda: None)(), optimizer=sgd())
    with as_if_on_accelerator():
        assert fit_watching_quiet_steps(model, host_reads) == []


@pytest.mark.parametrize("pooling", ["last", "first", "mean", "max", "attention", None])
@pytest.mark.parametrize("name", [*ENCODERS, "default"])
def test_a_training_step_mixes_no_devices_and_needs_no_value(name, pooling, monkeypatch):
    def packed_by_shape(rnn, x, lengths):  # meta has no kernel for packed sequences
        assert lengths.tolist() == [3, 1]
        return x[..., :1] * rnn.bias_hh_l0[: rnn.hidden_size * (1 + rnn.bidirectional)]

    monkeypatch.setattr(_rnn, "run_packed", packed_by_shape)
    encoder = ENCODERS.get(name, lambda: None)()
    sizes = {"vocab_size": 9, "num_classes": 3, "class_weights": [1, 2, 3]}
    ids = torch.tensor([[1, 2, 0], [0, 0, 0]])
    if pooling is None:
        model, target = TokenClassifier(encoder, **sizes), ids
    else:
        model, target = SequenceClassifier(encoder, pooling=pooling, **sizes), ids[:, 0]
    batch = model.to(META)._apply_batch_transfer_handler(((ids, torch.tensor([3, 0])), target))
    with StrictDevice():
        model.training_loss(batch).mean().backward()
    assert batch[0][1].is_meta
    assert model.embedding.weight.grad.is_meta


def test_the_packed_path_reads_nothing_back():
    def rnn(packed):
        return packed, None

    x = torch.empty(3, 4, 2, device=META, requires_grad=True)
    features = _recurrence.run_packed(rnn, x, torch.tensor([2, 4, 1]))  # reading meta would raise
    assert (features.shape, features.device) == (x.shape, META)


@contextlib.contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_quiet_step_never_waits_for_the_gpu(name, precision):
    model = SequenceClassifier(ENCODERS[name]())
    fit_watching_quiet_steps(model, refusing_to_wait, accelerator="cuda", precision=precision)
    assert model.trainer.callback_metrics["val/loss"].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_half_precision_learns_on_the_gpu(precision):
    trainer = quiet_trainer(accelerator="cuda", precision=precision, max_epochs=8)
    trainer.fit(SequenceClassifier(), TextClassificationData(labelled_texts(), batch_size=8))
    assert trainer.callback_metrics["val/accuracy"] == 1
