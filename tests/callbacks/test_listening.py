import pytest
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar

from lightning_ext import MovingAverageSummary, ScalarHistory, ScalarPrinter
from tests.callbacks.toys import Regressor, fit, rows


class Talkative(Regressor):
    """Logs in every place that Lightning allows, some of them after the callbacks' turn."""

    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx), on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", float(batch_idx))

    def on_train_epoch_end(self):
        self.log("last_word", self.current_epoch + 0.5)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.log("test/score", 3.0)


OPTIONS = {"max_epochs": 2, "log_every_n_steps": 2, "num_sanity_val_steps": 1}


@pytest.mark.parametrize("with_logger", [True, False])
def test_the_history_is_what_a_logger_gets(with_logger):
    options = OPTIONS | {"accumulate_grad_batches": 2, "val": [rows(1), rows(2)]}
    expected = fit(Talkative(), [MovingAverageSummary()], **options).scalars
    del expected["epoch"]
    history = ScalarHistory()
    options |= {} if with_logger else {"logger": False}
    fit(Talkative(), [history, MovingAverageSummary()], **options)
    assert {name: dict(history.history(name)) for name in history.names} == expected


def test_later_callbacks_see_this_steps_and_this_epochs_values():
    history, seen = ScalarHistory(), []
    reader = LambdaCallback(
        on_train_batch_end=lambda *_: seen.append(history.latest("index_step")),
        on_train_epoch_end=lambda *_: seen.append(history.latest("index_epoch")),
    )
    fit(Talkative(), [history, reader], rows(4), log_every_n_steps=2)
    assert seen == [None, 1, 1, 3, 1.5]


def test_the_history_is_bounded_and_filtered_and_hears_tests():
    history, model = (
        ScalarHistory(2, include=["index*", "test/*"], exclude=["*_epoch"]),
        Talkative(),
    )
    with pytest.warns(UserWarning, match="'test/\\*', which matches nothing"):
        fit(model, [history])
    model.trainer.test(model, rows(1), verbose=False)
    assert history.names == ["index_step", "test/score"]
    assert history.history("index_step") == [(4, 4), (5, 5)]
    assert history.latest("test/score") == 3


@pytest.mark.parametrize("bar", [None, TQDMProgressBar, RichProgressBar])
def test_each_table_holds_its_epochs_last_values(bar, capsys):
    printer = ScalarPrinter(include=["index*", "last_word"], exclude=["*_step"])
    callbacks = [bar(), printer] if bar else [printer]
    fit(Talkative(), callbacks, enable_progress_bar=bool(bar), **OPTIONS)
    printed = capsys.readouterr().out
    for epoch, step in [(0, 5), (1, 11)]:
        rows = f"  index_epoch           2.5\n  last_word             {epoch}.5\n"
        assert f"Epoch {epoch}, step {step}\n{rows}" in printed


def test_the_printer_keeps_its_period_and_prints_the_rest_at_the_end(capsys):
    fit(Regressor(), [ScalarPrinter(2), MovingAverageSummary()], rows(1), max_epochs=3)
    lines = capsys.readouterr().out.splitlines()
    assert lines[::3] == ["Epoch 1, step 1", "Epoch 2, step 2"]
    assert [line.split()[0] for line in lines[1:3]] == ["train/loss", "train/loss_avg"]
