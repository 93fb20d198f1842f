import io
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.checkpoint import checkpoint

from lightning_ext import SummaryCollector, summary
from lightning_ext._utils.errors import InputError
from tests.callbacks.toys import Regressor, Scripted, assert_histogram_of, fit, numbers, rows


def recorded(record, values=(1,), collectors=None, **options):
    """Fit a module that calls ``record(value)`` on each batch, and return what was logged."""

    def step(module, loss):
        record(loss)
        return loss

    return fit(Scripted(step), collectors or [SummaryCollector(1)], numbers(values), **options)


def test_with_no_collector_a_call_evaluates_nothing():
    calls = []
    for name in summary.__all__:
        getattr(summary, name)("x", lambda: calls.append(1))
    assert not calls


def test_only_moving_averages_are_evaluated_on_steps_that_are_not_due():
    calls = []

    def record(x):
        summary.scalar("a", lambda: calls.append("scalar") or x)
        summary.moving_average("b", lambda: calls.append("average") or x)

    logged = recorded(record, [1, 2, 3], [SummaryCollector(3)]).scalars
    assert calls == ["average", "average", "scalar", "average"]
    assert logged == {"a": {2: 3}, "b": {2: pytest.approx(2.034181)}}


def test_each_collection_has_its_own_schedule_and_the_default_is_every_epoch():
    def record(x):
        summary.scalar("light", x)
        summary.scalar("heavy", x, collection="heavy")
        summary.scalar("unclaimed", x, collection="other")

    collectors = [SummaryCollector(every_n_steps=2), SummaryCollector(collection="heavy")]
    logged = recorded(record, [1, 2, 3], collectors, max_epochs=2).scalars
    assert logged == {"light": {1: 2, 3: 1, 5: 3}, "heavy": {2: 3, 5: 3}}


def test_a_steps_calls_are_pooled_by_element_over_its_batches():
    def record(x):
        for values in (x.expand(int(x)), np.float32(10)):
            summary.scalar("mean", values)
            summary.moving_average("smooth", values)
            summary.histogram("spread", values, bins=3)

    collectors = [SummaryCollector(every_n_epochs=1)]
    logged = recorded(record, [9, 9, 1, 3], collectors, accumulate_grad_batches=2)
    assert logged.scalars["mean"] == {1: 5}
    assert logged.scalars["smooth"] == {1: pytest.approx((182 * 0.95 + 30) / (20 * 0.95 + 6))}
    assert_histogram_of(logged.histograms["spread"][1], torch.tensor([1, 3, 3, 3, 10, 10]))


def test_masked_elements_never_count():
    values, mask = torch.tensor([[1, 3], [torch.nan, 99]]), torch.tensor([1, 0])

    def record(x):
        summary.scalar("mean", values, mask)
        summary.scalar("nothing", values, torch.zeros(2))
        summary.moving_average("smooth", values, mask)
        summary.histogram("spread", values, mask)
        summary.statistics("of", values, mask, which=["max", "nan_count"])

    logged = recorded(record)
    found = {name: series[0] for name, series in logged.scalars.items()}
    assert found == {"mean": 2, "smooth": 2, "of/max": 3, "of/nan_count": 0}
    assert logged.histograms["spread"][0].count == 2


def test_statistics_are_of_the_finite_values_as_they_were_at_the_call():
    def record(x):
        values = torch.tensor([0, 0, 3, -4, torch.nan, torch.inf, torch.inf, 0])
        summary.statistics("x", values)
        summary.histogram("log", values, scale="log")
        values.zero_()

    logged = recorded(record)
    expected = {"mean": -0.2, "rms": 5**0.5, "norm": 5, "min": -4, "max": 3, "zero_share": 3 / 8}
    expected = {f"x/{name}": value for name, value in expected.items()}
    expected |= {"x/nan_count": 1, "x/inf_count": 2, "log/nan_count": 1, "log/inf_count": 2}
    assert {name: s[0] for name, s in logged.scalars.items()} == pytest.approx(expected)
    assert_histogram_of(logged.histograms["log"][0], torch.tensor([3.0, 4.0]).log10())


def test_a_steps_images_form_a_grid_and_all_its_texts_are_kept():
    def record(x):
        summary.image("one" if x == 1 else "other", np.ones((5, 6)))
        summary.image("both", x.expand(3, 5, 6) / 2)
        summary.text("note", f"batch {x:.0f}")

    logged = recorded(record, [1, 2], accumulate_grad_batches=2)
    one, both = (Image.open(io.BytesIO(logged.images[name][0])) for name in ("one", "both"))
    assert one.size == (6, 5)
    assert both.width * both.height >= 2 * 30
    assert logged.texts == [(0, "note", "batch 1"), (0, "note", "batch 2")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointings_second_pass_is_not_recorded(reentrant):
    passes = []

    def block(x):
        passes.append(1)
        summary.histogram("x", x)
        return x.sin().sin()

    model = Scripted(lambda module, loss: checkpoint(block, loss, use_reentrant=reentrant))
    logged = fit(model, [SummaryCollector(1)], numbers([1]))
    assert (len(passes), logged.histograms["x"][0].count) == (2, 1)


def test_calls_in_compiled_code_break_no_graph_and_the_collector_says_it_got_nothing():
    @torch.compile(fullgraph=True, backend="eager")
    def record(x):
        summary.scalar("a", x)
        summary.moving_average("b", x)
        summary.histogram("c", x)
        return x + 1

    with pytest.warns(UserWarning, match="no summary call named that collection"):
        assert not recorded(record).scalars


def test_calls_under_vmap_in_another_thread_or_in_validation_are_not_recorded():
    def record(x):
        summary.scalar("here", x)
        torch.vmap(lambda v: summary.scalar("mapped", v) or v)(torch.ones(2))
        thread = threading.Thread(target=summary.scalar, args=("elsewhere", 1))
        thread.start()
        thread.join()

    assert list(recorded(record).scalars) == ["here"]
    logged = fit(Regressor(), [SummaryCollector(1)], val=rows(1), val_check_interval=2)
    assert {found.count for found in logged.histograms["output/values"].values()} == {4}


def test_a_collector_that_was_never_due_says_so():
    with pytest.warns(UserWarning, match="with every_n_steps=50, it was not due"):
        recorded(lambda x: summary.scalar("x", x), collectors=[SummaryCollector(50)])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda x: summary.scalar(x, "name"), "first argument is its name"),
        (lambda x: summary.scalar("x", "word"), "'x' was given a str"),
        (lambda x: summary.scalar("x", torch.ones(2, 3), torch.ones(3)), r"\(3,\).*\(2, 3\)"),
        (lambda x: summary.histogram("x", x, scale="ln"), "scale is 'ln'"),
        (lambda x: summary.statistics("x", x, which=["mode"]), "'mode', but must be one of"),
    ],
)
def test_bad_arguments_are_named_at_the_call(record, message):
    with pytest.raises(InputError, match=message):
        recorded(record)
