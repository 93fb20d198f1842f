"""Histograms over time."""

import math

import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_ext.callbacks import HistogramSummary, default_callbacks
from lightning_ext.writers import JSONLogger
from tests.report.runs import (
    charts_of,
    new_run,
    page_of,
    sections_of,
    text_of,
)
from tests.support.trainers import quiet_trainer


def test_the_bands_are_the_tensors_quantiles():
    writer, folder = new_run()
    values = torch.randn(20_000).exp()
    writer.histogram("weights/layer.weight", values)
    [chart] = charts_of(page_of(folder), "distribution")
    expected = np.quantile(values, [0, 0.05, 0.25, 0.5, 0.75, 0.95, 1])
    np.testing.assert_allclose(np.ravel(chart["quantiles"]), expected, atol=values.max() / 64)


def test_awkward_histograms_are_drawn():
    writer, folder = new_run()
    tensors = [[], [math.nan], [1e16] * 3, [-1.7e308, 1.7e308], [math.inf, 0]]
    for step, values in enumerate(tensors):
        writer.histogram("h", torch.tensor(values, dtype=torch.float64), step=step)
    [chart] = charts_of(page_of(folder), "distribution")
    assert chart["quantiles"][6] == [None, None, 1e16, None, 0]
    assert [mark["step"] for mark in chart["marks"]] == [1, 4]


def test_zeros_on_a_log_scale_are_not_taken_for_infinities():
    model, logger = BoringModel(), JSONLogger()
    model.idle = torch.nn.Parameter(torch.zeros(3))
    callbacks = [HistogramSummary(every_n_steps=1, scale="log", updates=True)]
    quiet_trainer(logger=logger, callbacks=callbacks, max_steps=2).fit(model)
    page = page_of(logger.log_dir)
    assert sections_of(page) == ["training", "metrics", "layers", "settings"]
    assert {chart["y_title"] for chart in charts_of(page, "distribution")} == {"log10 |x|"}


def test_a_layer_with_no_gradient_is_marked():
    model, logger = BoringModel(), JSONLogger()
    model.idle = torch.nn.Linear(2, 2)
    quiet_trainer(logger=logger, callbacks=[HistogramSummary(1)], max_steps=2).fit(model)
    assert " layer idle no gradient " in text_of(page_of(logger.log_dir))


def test_the_default_callbacks_give_a_histogram_of_the_first_step():
    logger = JSONLogger()
    options = {"limit_train_batches": 3, "accumulate_grad_batches": 2}
    quiet_trainer(logger=logger, callbacks=default_callbacks(), **options).fit(BoringModel())
    charts = charts_of(page_of(logger.log_dir), "distribution")
    assert [chart["x"] for chart in charts] == [[0, 1]] * 4


@pytest.mark.parametrize("rest", [torch.randn, torch.rand, lambda n: -torch.rand(n)])
def test_a_spike_at_zero_does_not_hide_the_other_values(rest):
    writer, folder = new_run()
    values = rest(2000)
    writer.histogram("exact", torch.cat([values, torch.zeros(198_000)]))
    writer.histogram("near", torch.cat([values, torch.full([198_000], 1e-9)]))
    exact, near = charts_of(page_of(folder), "distribution")
    assert exact["notes"] == ["99.0% are 0 and left out"]
    expected = np.quantile(values, [0.25, 0.5, 0.75])
    np.testing.assert_allclose(np.ravel(exact["quantiles"][2:5]), expected, atol=0.1)
    assert [chart["bars"][0][3] for chart in (exact, near)] == [0, 1]  # whether of log counts
    assert all(np.median(chart["bars"][0][2]) > 15 for chart in (exact, near))
