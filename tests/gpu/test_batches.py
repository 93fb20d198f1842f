"""A batch that trains on a CPU trains on a device, and one that is refused there is refused too."""

from collections import namedtuple

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ext import InputError, MaskedLossModule, SequenceClassifier, TokenClassifier
from lightning_ext.encoders import BagEncoder
from lightning_ext.losses import MaskedBCEWithLogitsLoss, MaskedCrossEntropyLoss, MaskedCTCLoss
from tests.gpu.setups import STEADY
from tests.support.models import Regressor
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.gpu

Pair = namedtuple("Pair", "inputs target")
IDS, LENGTHS, X = torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1]), torch.eye(2, 3)


def classifier(cls=SequenceClassifier):
    return cls(BagEncoder(), vocab_size=9, num_classes=3, **STEADY)


class Plain(MaskedLossModule):
    def __init__(self, loss):
        super().__init__(loss)
        self.net = torch.nn.Linear(3, 3)

    def forward(self, x):
        return self.net(x)


class WithLengths(Regressor):
    def training_step(self, batch, batch_idx):
        x, y, lengths = batch
        return self.loss(self(x), y, torch.arange(2, device=y.device) < lengths[:, None])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx), sync_dist=True)


class Shifting(SequenceClassifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] - 1


class ShiftingInPlace(SequenceClassifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[1][:] -= 1
        return batch


class ByName(SequenceClassifier):
    def forward_batch(self, batch):
        return self(*batch.inputs), batch.target, None


def run(make_trainer, make_model, inputs, target, *rest, kind=lambda *parts: parts):
    def loader():
        return DataLoader([0], collate_fn=lambda _: kind(inputs, torch.tensor(target), *rest))

    torch.manual_seed(0)
    trainer = make_trainer()
    trainer.fit(make_model(), loader(), loader())
    return trainer.callback_metrics["val/loss"].item()


@pytest.mark.parametrize(
    "case",
    [
        (WithLengths, X, [[1.0, 2.0], [3.0, 4.0]], LENGTHS),
        (lambda: classifier(Shifting), (IDS, LENGTHS), [1, 3]),
        (lambda: classifier(ShiftingInPlace), (IDS, LENGTHS), [1, 3]),
        (lambda: classifier(ByName), (IDS, LENGTHS), [1, 2]),
        (lambda: classifier(TokenClassifier), (IDS, LENGTHS), [[0, 1], [2, 77]]),
    ],
    ids=["own step", "shifted labels", "shifted in place", "by name", "junk in the padding"],
)
def test_what_trains_on_the_cpu_trains_alike(case, gpu):
    kind = {"kind": Pair} if len(case) == 3 else {}
    expected = run(quiet_trainer, *case, **kind)
    assert run(gpu.trainer, *case, **kind) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ((lambda: Plain(MaskedCrossEntropyLoss()), X, [0, 7]), "label 7.*from 0 to 2"),
        ((lambda: Plain(MaskedCTCLoss()), X[None], [[1, 7]]), "label 7.*from 0 to 2"),
        ((lambda: Plain(MaskedBCEWithLogitsLoss()), X, [[2.0] * 3] * 2), "target holds 2"),
        ((Regressor, X, [[1.0] * 2] * 2, LENGTHS), "mask holds 2"),
        ((classifier, (IDS + 50, LENGTHS), [0, 1]), "token id 51"),
        ((classifier, (IDS, LENGTHS + 1), [0, 1]), "lengths holds 3"),
        ((lambda: classifier(TokenClassifier), (IDS, LENGTHS), [[0, 7], [2, 9]]), "label 7"),
    ],
)
def test_what_the_cpu_refuses_is_refused_before_a_kernel_sees_it(case, message, gpu):
    for make_trainer in (quiet_trainer, gpu.trainer):
        with pytest.raises(InputError, match=message):
            run(make_trainer, *case)


def test_validation_is_checked_too(gpu):
    loader = DataLoader([(X[0], 7)])
    with pytest.raises(InputError, match="label 7"):
        gpu.trainer().validate(Plain(MaskedCrossEntropyLoss()), loader)
