"""Prediction needs no targets, whatever form the batches have."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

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


def test_an_own_forward_batch_gets_each_batch_once_and_as_it_is():
    seen = []

    class Own(Regressor):
        def forward_batch(self, batch):
            seen.append(list(batch))
            return self(batch["x"]), batch.get("y"), None

    model = Own()
    torch.testing.assert_close(predicted(model, *[{"x": X}] * 5), model(X).repeat(5, 1))
    assert seen == [["x"]] * 5
    with pytest.raises(KeyError, match="x"):
        predicted(model, {"z": X})


def few_rows_on_ranks():
    trainer = quiet_trainer(devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
    torch.manual_seed(0)
    model = Regressor()
    ranks, sets = trainer.distributed_sampler_kwargs, [TensorDataset(X[:n]) for n in (1, 2, 4)]
    loaders = [
        DataLoader(rows, sampler=DistributedSampler(rows, shuffle=False, **ranks)) for rows in sets
    ]
    return [torch.cat(trainer.predict(model, loader)) for loader in loaders]


def test_fewer_rows_than_ranks_give_one_prediction_each(tmp_path):
    expected = Regressor()(X)
    for rank, found in enumerate(run_on_ranks(few_rows_on_ranks, 3, tmp_path)):
        torch.testing.assert_close(found, [expected[rank:n:3] for n in (1, 2, 4)])


@pytest.mark.parametrize("rows", [2, 4])
def test_a_first_row_that_is_taken_for_the_inputs_is_refused(rows):
    class Indexes(Regressor):
        def forward_batch(self, batch):
            return self(batch[0]), batch[1], None

    with pytest.raises(InputError, match="Predict on TensorDataset"):
        predicted(Indexes(), X[:rows])


def test_a_forward_that_takes_a_whole_dictionary_gets_it():
    class Whole(Regressor):
        def forward(self, batch):
            return self.net(batch["x"])

    model = Whole()
    torch.testing.assert_close(predicted(model, {"x": X}), model({"x": X}))
