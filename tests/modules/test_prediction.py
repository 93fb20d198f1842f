"""Prediction needs no targets, whatever form the batches have."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_ext import InputError, SequenceClassifier, TokenClassifier
from tests.support.models import ENCODERS, Regressor
from tests.support.trainers import quiet_trainer, run_on_ranks

IDS, LENGTHS = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])
X = torch.arange(12.0).view(4, 3)


def predicted(model, *batches):
    return torch.cat(quiet_trainer().predict(model, DataLoader(batches, None, collate_fn=same)))


def same(batch):
    return batch


@pytest.mark.parametrize("lengths", [[3, 2], (3, 2), np.array([3, 2])])
@pytest.mark.parametrize("name", [*ENCODERS, "default"])
@pytest.mark.parametrize("cls", [SequenceClassifier, TokenClassifier])
def test_lengths_may_be_a_list(cls, name, lengths):
    model = cls(ENCODERS.get(name, lambda: None)(), vocab_size=9, num_classes=2).eval()
    assert torch.equal(model(IDS, lengths), model(IDS, LENGTHS))
    x = model.embedding(IDS, LENGTHS)
    assert torch.equal(model.encoder(x, lengths), model.encoder(x, LENGTHS))
    target = IDS % 2 if cls is TokenClassifier else IDS[:, 0] % 2
    losses = [model.training_loss(((IDS, given), target)).total for given in (lengths, LENGTHS)]
    assert torch.equal(*losses)


@pytest.mark.parametrize("lengths", [None, "32", [[3], [2, 1]], [3.0, 2.0], [3]])
def test_other_lengths_are_refused(lengths):
    with pytest.raises(InputError, match="lengths"):
        SequenceClassifier(vocab_size=9, num_classes=2)(IDS, lengths)


class PassesThrough(TokenClassifier):
    def forward_batch(self, batch):
        return super().forward_batch(batch)


@pytest.mark.parametrize(
    "batch", [(IDS, LENGTHS), [IDS, [3, 2]], ((IDS, LENGTHS),), ((IDS, LENGTHS), IDS % 2)]
)
@pytest.mark.parametrize("cls", [SequenceClassifier, TokenClassifier, PassesThrough])
def test_a_classifier_predicts_on_inputs_with_or_without_targets(cls, batch):
    model = cls(vocab_size=9, num_classes=2).eval()
    torch.testing.assert_close(predicted(model, batch), model(IDS, LENGTHS))


def looks_up(self, batch):
    return self(batch["x"]), batch["y"], None


def derives(self, batch):
    target = batch.pop("y")[:, 1:].float()
    return self(batch.pop("x")), target, ~torch.isnan(target) & (target != -100)


def unpacks(self, batch):
    x, target = batch
    return self(x), target.log(), None


def unpacks_a_mask(self, batch):
    x, target, mask = batch
    return self(x), target, mask.bool()


@pytest.mark.parametrize(
    ("forward_batch", "batch"),
    [
        (looks_up, {"x": X}),
        (derives, {"x": X}),
        (unpacks, [X]),
        (unpacks, X),
        (unpacks_a_mask, [X]),
    ],
)
def test_an_own_forward_batch_predicts_without_labels_and_runs_once_a_batch(forward_batch, batch):
    model, calls = type("Own", (Regressor,), {"forward_batch": forward_batch})(), []
    expected = model(X)
    model.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(predicted(model, *[batch] * 5), expected.repeat(5, 1))
    assert len(calls) <= 6


def test_a_missing_input_is_not_taken_for_a_missing_label():
    model = type("Own", (Regressor,), {"forward_batch": looks_up})()
    for batches in ([{"z": X}], [{"x": X}, {"z": X}]):
        with pytest.raises(KeyError, match="x"):
            predicted(model, *batches)


def few_rows_on_ranks():
    trainer = quiet_trainer(devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
    torch.manual_seed(0)
    model = Regressor()
    return [torch.cat(trainer.predict(model, DataLoader(TensorDataset(X[:n])))) for n in (1, 2, 4)]


def test_fewer_rows_than_ranks_give_one_prediction_each(tmp_path):
    expected = Regressor()(X)
    for rank, found in enumerate(run_on_ranks(few_rows_on_ranks, 3, tmp_path)):
        torch.testing.assert_close(found, [expected[rank:n:3] for n in (1, 2, 4)])


def test_flat_batches_lack_their_last_part():
    class Adds(Regressor):
        def forward_batch(self, batch):
            x, z, y = batch
            return self(x + z), y, None

    model = Adds()
    torch.testing.assert_close(predicted(model, (X, X)), model(2 * X))


@pytest.mark.parametrize("rows", [2, 4])
def test_a_first_row_that_is_taken_for_the_inputs_is_warned_about(rows):
    class Indexes(Regressor):
        def forward_batch(self, batch):
            return self(batch[0]), batch[1], None

    with pytest.warns(UserWarning, match="predict on TensorDataset"):
        predicted(Indexes(), X[:rows])


def test_a_forward_that_takes_a_whole_dictionary_still_gets_it():
    class Whole(Regressor):
        def forward(self, x):
            return self.net(x["x"])

    model = Whole()
    torch.testing.assert_close(predicted(model, {"x": X}), model({"x": X}))
