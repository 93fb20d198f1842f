import json
import zlib
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ext import SequenceClassifier
from lightning_ext.data import TextClassificationData
from tests.data.support import Recorder, numbered_rows, rows_of
from tests.support.models import labelled_texts
from tests.support.trainers import quiet_trainer, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*validation", "ignore:Be aware")


def trained_on(count=50, trainer=None, ckpt_path=None, **options):
    model = Recorder()
    data = TextClassificationData(numbered_rows(count), **{"batch_size": 8} | options)
    (trainer or quiet_trainer(max_epochs=3)).fit(model, data, ckpt_path=ckpt_path)
    return model.rows("train")


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("group_by_length", [True, False])
def test_each_epoch_has_every_row_once_in_a_new_order(group_by_length):
    loader = TextClassificationData(
        numbered_rows(100), batch_size=8, val_fraction=0, group_by_length=group_by_length
    ).train_dataloader()
    first, second = ([rows_of(batch) for batch in loader] for _ in range(2))
    assert len(first) == len(loader) == 13
    assert len(set(flat(first))) == len(flat(first)) == 100
    assert set(flat(first)) == set(flat(second))
    assert first != second


def test_grouping_saves_padding_without_sorting_the_epoch():
    def widths(group_by_length):
        batches = trained_on(300, quiet_trainer(), group_by_length=group_by_length)
        return [max(map(len, batch)) for batch in batches]

    grouped = widths(True)
    assert sum(grouped) < 0.7 * sum(widths(False))
    assert grouped[:-1] != sorted(grouped[:-1])


def test_the_order_follows_seed_everything():
    def order(seed):
        seed_everything(seed, verbose=False)
        return trained_on()

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("saving", "steps"),
    [({"every_n_epochs": 1}, 6), ({"every_n_train_steps": 4}, 8), ({"every_n_train_steps": 6}, 12)],
)
def test_a_resumed_run_gets_the_batches_that_were_still_to_come(saving, steps, num_workers):
    seed_everything(1, verbose=False)
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, **saving)
    trainer = quiet_trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True)
    whole = trained_on(trainer=trainer)
    seed_everything(2, verbose=False)
    assert trained_on(ckpt_path=f"step={steps}.ckpt", num_workers=num_workers) == whole[steps:]


def test_overfitting_repeats_one_batch():
    first, *others = trained_on(trainer=quiet_trainer(max_epochs=3, overfit_batches=1))
    assert others == [first, first]


def on_two_ranks():
    def trainer():
        return quiet_trainer(devices=2, strategy="ddp", max_epochs=2)

    results = {n: trained_on(n, trainer(), batch_size=4, val_fraction=0) for n in (27, 25)}
    data = TextClassificationData(numbered_rows(30), predict_file=numbered_rows(7), batch_size=2)
    return results, flat(trainer().predict(Recorder(), data))


def test_two_ranks_share_the_batches_of_one_process(tmp_path):
    (first, predicted_0), (second, predicted_1) = run_on_ranks(on_two_ranks, 2, tmp_path)

    def together(count):
        return [sorted(a + b) for a, b in zip(first[count], second[count], strict=True)]

    alone = trained_on(27, quiet_trainer(max_epochs=2), val_fraction=0)
    assert together(27) == [sorted(batch) for batch in alone]
    # One row is left for the last step, so one is repeated to keep the other rank in step.
    epoch = flat(together(25)[:4])
    assert (len(epoch), len(set(epoch))) == (26, 25)

    data = TextClassificationData(numbered_rows(30), predict_file=numbered_rows(7))
    rows = rows_of(next(iter(data.predict_dataloader())))
    assert (predicted_0, predicted_1) == (rows[::2], rows[1::2])


def steps_of(batches, k):
    return [sorted(flat(batches[start : start + k])) for start in range(0, len(batches), k)]


@pytest.mark.parametrize("count", [203, 200])
def test_a_step_has_the_same_rows_however_it_is_split(count):
    def steps(batch_size, k):
        trainer = quiet_trainer(accumulate_grad_batches=k)
        return steps_of(trained_on(count, trainer, batch_size=batch_size, val_fraction=0), k)

    assert steps(8, 1) == steps(4, 2) == steps(2, 4)


def test_the_default_classifier_takes_the_same_steps_however_they_are_split():
    def weights(batch_size, k):
        torch.manual_seed(0)
        model = SequenceClassifier(dropout=0, token_dropout=0)
        trainer = quiet_trainer(accumulate_grad_batches=k, max_epochs=2, precision="64-true")
        trainer.fit(model, TextClassificationData(labelled_texts(29), batch_size=batch_size))
        return list(model.parameters())

    torch.testing.assert_close(weights(8, 1), weights(4, 2), atol=1e-10, rtol=0)


def test_a_run_that_accumulates_resumes_in_the_order_that_it_began_with():
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    whole = trained_on(trainer=quiet_trainer(callbacks=saver, enable_checkpointing=True, **options))
    assert trained_on(trainer=quiet_trainer(**options), ckpt_path="step=2.ckpt") == whole[4:]


def test_a_loaders_state_of_either_format_gives_the_batches_that_it_did():
    for stored in json.loads((Path(__file__).parent / "fixtures/loader_v2.json").read_text()):
        rows = numbered_rows(20)
        data = TextClassificationData(rows, batch_size=2)
        checksum = zlib.crc32(repr([label for _, label in rows]).encode())
        split = {"fraction": 0.1, "seed": 0, "rows": checksum}
        data.load_state_dict({"format_version": 2, "seed": None, "split": split})
        loader = data.train_dataloader()
        loader.accumulation = lambda: 3
        loader.load_state_dict(stored["state"])
        assert [lengths.tolist() for (_, lengths), _ in loader] == stored["lengths"]
