"""CTC agrees with torch's on each row alone, and trains and validates like any other loss."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from lightning_ext import InputError, MaskedLossModule
from lightning_ext.losses import MaskedCTCLoss
from tests.support.models import sgd
from tests.support.trainers import quiet_trainer

LENGTHS = torch.tensor([7, 3, 5, 0, 6, 7])
TARGET = torch.tensor(
    [[1, 1, 2], [3, -100, -100], [-100, 2, 1], [-100] * 3, [2, 3, -100], [1, 2, 3]]
)


def by_rows(logits):
    """Return the loss and the number of labels of each row that has any."""
    found = []
    for row, length, target in zip(logits, LENGTHS, TARGET, strict=True):
        if size := len(labels := target[target >= 0]):
            frames = row[:length].log_softmax(1)
            found.append(F.ctc_loss(frames, labels, length, torch.tensor(size), reduction="sum"))
    return torch.stack(found), (TARGET >= 0).sum(1)[LENGTHS > 0]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sample_mean", "sum"])
def test_values_and_gradients_ignore_whatever_the_padding_holds(reduction, masked):
    logits = torch.randn(6, 7, 4, dtype=torch.float64)
    logits[torch.arange(7) >= LENGTHS[:, None]] = torch.nan
    each, sizes = by_rows(logits.requires_grad_())
    means = {"mean": each.sum() / sizes.sum(), "sample_mean": (each / sizes).mean()}
    expected = means.get(reduction, each.sum())
    target = (TARGET.where(TARGET >= 0, 99), TARGET >= 0) if masked else (TARGET,)
    found = MaskedCTCLoss(reduction=reduction)((logits, LENGTHS), *target)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def test_predictions_are_the_greedy_decoding():
    logits = F.one_hot(torch.tensor([[1, 1, 0, 1, 2, 2], [0, 2, 2, 1, 1, 1]])).float()
    decoded = MaskedCTCLoss().to_predictions((logits, torch.tensor([6, 3])))
    assert [row[row != -100].tolist() for row in decoded] == [[1, 1, 2], [2]]


class Recogniser(MaskedLossModule):
    def __init__(self, **options):
        super().__init__(MaskedCTCLoss(), optimizer=sgd(), **options)
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 4)

    def forward(self, x, lengths):
        return self.net(x), lengths


class DecodedLength(MeanMetric):
    def update(self, decoded, target):
        super().update((decoded != -100).sum(1).float())


def test_a_module_trains_exactly_and_validates():
    x, results = torch.randn(6, 7, 2), []
    rows = [((row[0], row[1]), row[2]) for row in TensorDataset(x, LENGTHS, TARGET)]
    for size, k in ((6, 1), (1, 6)):
        model = Recogniser(metrics={"length": DecodedLength()})
        trainer = quiet_trainer(accumulate_grad_batches=k, max_epochs=2)
        trainer.fit(model, DataLoader(rows, size), DataLoader(rows, size))
        results.append((model.net.weight, dict(trainer.callback_metrics)))
    torch.testing.assert_close(*results)
    each, sizes = by_rows(model.net(x))
    torch.testing.assert_close(results[0][1]["val/loss"], each.sum() / sizes.sum())
    decoded = model.loss.to_predictions(model(x, LENGTHS))
    assert results[0][1]["val/length"] == pytest.approx((decoded != -100).sum().item() / 5)


@pytest.mark.parametrize(
    ("input", "target", "message"),
    [
        (torch.ones(6, 4), TARGET, r"must be \[batch, time, classes\]"),
        ((torch.ones(6, 5, 4), LENGTHS), TARGET, "lengths of its output"),
        (torch.ones(6, 7, 4), TARGET.clamp(min=0), "which is the blank"),
        (torch.ones(6, 7, 3), TARGET, "the label 3"),
        (torch.ones(6, 7, 4), TARGET.float(), "must hold class indices"),
        (torch.ones(5, 7, 4), TARGET, "6 rows, but the logits have 5"),
    ],
)
def test_bad_input_is_named(input, target, message):
    with pytest.raises(InputError, match=message):
        MaskedCTCLoss()(input, target)
