import math

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)

from lightning_ext import LossTerms, MovingAverageSummary
from lightning_ext._utils.errors import InputError
from lightning_ext.losses import LOSS_TERMS_KEY
from tests.callbacks.toys import Regressor, Scripted, TwoOptimizers, fit, numbers, rows

AVERAGE = "train/loss_avg"


def ema(values, decay=0.95):
    return pd.Series(list(values)).ewm(alpha=1 - decay).mean().tolist()


def averaged(losses, callback=None, model=None, name=AVERAGE, **options):
    callbacks = [callback or MovingAverageSummary()]
    return fit(model or Scripted(), callbacks, numbers(losses), **options).scalars[name]


def test_the_average_is_debiased():
    assert averaged([1, 2, 3]) == pytest.approx({0: 1, 1: 1.512821, 2: 2.034181})


def test_a_window_weighs_its_steps_evenly():
    assert averaged([1, 2, 6, 10], MovingAverageSummary(window=3)) == {0: 1, 1: 1.5, 2: 3, 3: 6}


@pytest.mark.parametrize("accumulation", [1, 2, 3, 8])
def test_a_constant_loss_reads_true_from_the_first_step(accumulation):
    expected = dict.fromkeys(range(math.ceil(7 / accumulation)), 4)
    assert averaged([4] * 7, accumulate_grad_batches=accumulation) == pytest.approx(expected)


def test_accumulation_may_change_during_the_run():
    callbacks = [MovingAverageSummary(), GradientAccumulationScheduler({1: 2})]
    logged = fit(Scripted(), callbacks, numbers([4] * 2), max_epochs=2)
    assert logged.scalars[AVERAGE] == pytest.approx({0: 4, 1: 4, 2: 4})


def test_a_constant_loss_reads_true_under_manual_optimization():
    model = Scripted()
    model.automatic_optimization = False
    assert averaged([4] * 2, model=model) == pytest.approx({0: 4, 1: 4})


def test_a_step_that_returns_nothing_has_its_logged_loss_averaged():
    logged = fit(TwoOptimizers(), [MovingAverageSummary()]).scalars
    assert logged[AVERAGE] == pytest.approx(dict(enumerate(ema(logged["train/loss"].values()))))


def test_steps_between_logging_steps_count():
    expected = ema(range(7))
    assert averaged(range(7), log_every_n_steps=3) == pytest.approx(
        {2: expected[2], 5: expected[5]}
    )


def test_loss_terms_weigh_batches_by_their_counts():
    def step(module, n):
        return {"loss": n * 1000, "loss_terms": LossTerms((n * n).detach(), n.detach().long())}

    found = averaged([1, 3, 0, 0, 2], model=Scripted(step), accumulate_grad_batches=2)
    last = (10 * 0.95**2 + 4) / (4 * 0.95**2 + 2)
    assert found == pytest.approx({0: 2.5, 1: 2.5, 2: last})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_loss_is_counted_reported_and_left_out(bad):
    with pytest.warns(UserWarning, match="NaN or infinite") as caught:
        logged = fit(Scripted(), [MovingAverageSummary()], numbers([1, bad, 2, 3])).scalars
    assert logged[AVERAGE] == pytest.approx({0: 1, 1: 1, 2: 1.512821, 3: 2.034181})
    assert logged[f"{AVERAGE}_non_finite"] == {1: 1, 2: 1, 3: 1}
    assert sum("NaN" in str(warning.message) for warning in caught) == 1


def test_further_keys_come_from_outputs_and_from_self_log():
    def step(module, loss):
        module.log("logged", loss * 2, on_epoch=True, batch_size=1)
        if loss != 2:
            module.log("rare", loss)
        return {"loss": loss, "attached": loss * 3, "plain": 7, "many": loss + torch.arange(3)}

    keys = ["logged", "rare", "attached", "plain", "many", "loss"]
    logged = fit(Scripted(step), [MovingAverageSummary(window=9, keys=keys)], numbers([1, 2, 6]))
    assert [logged.scalars[f"{key}_avg"][2] for key in keys] == [6, 3.5, 9, 7, 4, 3]


def test_a_key_that_never_appears_warns():
    with pytest.warns(UserWarning, match="found no 'acuracy'.*train/loss"):
        fit(Regressor(), [MovingAverageSummary(keys=["acuracy"])])


def test_a_key_that_is_not_a_number_is_refused():
    model = Scripted(lambda module, loss: {"loss": loss, "word": "x"})
    with pytest.raises(InputError, match="a str under 'word'"):
        averaged([1], MovingAverageSummary(keys=["word"]), model)


def test_two_instances_keep_their_own_averages_and_names():
    callbacks = [MovingAverageSummary(), MovingAverageSummary(window=2)]
    callbacks.append(MovingAverageSummary(window=1, suffix="_last"))
    logged = fit(Scripted(), callbacks, numbers([1, 2, 3])).scalars
    found = [logged[name][2] for name in (AVERAGE, f"{AVERAGE}_2", "train/loss_last")]
    assert found == pytest.approx([2.034181, 2.5, 3])


def test_a_new_trainer_starts_afresh_and_a_second_fit_goes_on():
    callback, model = MovingAverageSummary(), Scripted()
    averaged([100], callback)
    found = averaged([1], callback, model)
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, numbers([1]))
    assert found == pytest.approx({0: 1, 1: 1})


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_bars_show_the_average(bar, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    fit(Scripted(), [MovingAverageSummary(), bar()], numbers([1, 2, 3]), enable_progress_bar=True)
    shown = capsys.readouterr().out
    assert AVERAGE in shown
    assert "2.03" in shown


@pytest.mark.parametrize(
    ("when", "options", "period"),
    [({}, {}, 6), ({"every_n_train_steps": 2}, {}, 2), ({}, {"val_check_interval": 3}, 3)],
)
def test_a_checkpoint_sees_the_current_average_between_logging_steps(when, options, period):
    expected = ema(fit(Regressor(), []).scalars["train/loss"].values())
    saver = ModelCheckpoint("saved", monitor=AVERAGE, save_top_k=-1, **when)
    options = options | {"log_every_n_steps": 50, "enable_checkpointing": True}
    fit(Regressor(), [saver, MovingAverageSummary()], val=rows(1), **options)
    scores = [float(score) for score in saver.best_k_models.values()]
    assert scores == pytest.approx(expected[period - 1 :: period])


def test_early_stopping_can_monitor_the_average_with_no_logger():
    stopper = EarlyStopping(AVERAGE, patience=2, min_delta=0.01)
    callbacks = [stopper, MovingAverageSummary()]
    fit(Scripted(), callbacks, numbers([4]), max_epochs=9, logger=False, log_every_n_steps=50)
    assert stopper.stopped_epoch == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"decay": 1.0}, "decay is 1.0"),
        ({"window": 0}, "window is 0"),
        ({"decay": 0.9, "window": 5}, "Both decay"),
        ({"suffix": ""}, "suffix is empty"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        MovingAverageSummary(**arguments)


@pytest.mark.parametrize(("options", "first"), [({}, 8), ({"window": 2}, 5)])
def test_while_every_recent_loss_is_nan_so_is_the_average_until_a_good_step(options, first):
    seen, losses = [], [1, "nan", 1, 1, *["nan"] * 6, 1]
    probe = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: seen.append(
            [
                trainer.progress_bar_metrics["train/loss_avg"],
                trainer.callback_metrics["train/loss_avg"],
            ]
        )
    )
    with pytest.warns(UserWarning, match="first at step 1"):
        logged = fit(Scripted(), [MovingAverageSummary(**options), probe], numbers(losses))
    expected = [math.nan if first <= step < 10 else 1 for step in range(11)]
    for series in (logged.scalars["train/loss_avg"].values(), *zip(*seen, strict=True)):
        assert list(map(float, series)) == pytest.approx(expected, nan_ok=True)


def test_the_bar_has_an_average_from_the_first_step():
    shown = []
    probe = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: shown.append(
            trainer.progress_bar_metrics["train/loss_avg"]
        )
    )
    logged = fit(
        Scripted(),
        [MovingAverageSummary(window=9), probe],
        numbers([1, 3, 5, 7]),
        log_every_n_steps=50,
    )
    assert shown == [1, 2, 2, 4]
    assert "train/loss_avg" not in logged.scalars


def test_terms_are_copied_since_a_cuda_graph_writes_over_its_outputs():
    total, count = torch.zeros(()), torch.ones(())

    def step(module, loss):
        return {"loss": loss, LOSS_TERMS_KEY: LossTerms(total.copy_(loss.detach()), count)}

    average = MovingAverageSummary(window=3, prog_bar=False)
    logged = fit(Scripted(step), [average], numbers([1, 2, 6]), log_every_n_steps=3)
    assert logged.scalars["train/loss_avg"] == {2: 3}


@pytest.mark.filterwarnings("error:MovingAverageSummary")
def test_with_keys_a_step_needs_no_loss_of_the_usual_name():
    logged = fit(
        Scripted(lambda m, loss: m.log("g_loss", loss)),
        [MovingAverageSummary(keys=["g_loss"])],
        numbers([2]),
    )
    assert logged.scalars["g_loss_avg"] == {0: 2}
