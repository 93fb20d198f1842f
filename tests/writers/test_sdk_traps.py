"""What the adapters do about each SDK's own habits."""

import html
import re

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from lightning_ext.stats import histogram
from lightning_ext.writers import writer_for
from lightning_ext.writers._comet import spread
from tests.support.backends import make_logger, read_back, tensorboard_events, wandb_rows
from tests.support.trainers import quiet_trainer

MARKUP = ["<b>x</b>", "**a** _b_ `c`", "a|b", "[a](b) ![c](d)", "&amp; \\*", "```\nx\n```", "a_b"]


@pytest.fixture(scope="module")
def comet():
    from comet_ml.data_structure import Histogram

    return Histogram


def test_tensorboard_gets_many_histograms_in_one_event(tmp_path):
    logger = make_logger("tensorboard", tmp_path)
    tensors = {f"layer{i}": torch.randn(100) + i for i in range(30)}
    writer_for(quiet_trainer(logger=logger)).histograms(tensors, step=2)
    [event] = tensorboard_events(logger)
    for value, tensor in zip(event.summary.value, tensors.values(), strict=True):
        found = [getattr(value.histo, name) for name in ("min", "max", "num", "sum", "sum_squares")]
        expected = [tensor.min(), tensor.max(), 100, tensor.sum(), tensor.square().sum()]
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_tensorboards_page_shows_markup_as_text(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    logger = make_logger("tensorboard", tmp_path)
    writer = writer_for(quiet_trainer(logger=logger))
    writer.text("text", "\n".join(MARKUP))
    writer.table("table", ["input"], [[cell] for cell in MARKUP])
    sources = (event.summary.value[0].tensor.string_val[0] for event in tensorboard_events(logger))
    text, table = map(markdown_to_safe_html, sources)
    assert html.unescape(re.fullmatch("(?s)<pre><code>([^<]*)\n</code></pre>", text)[1]) == (
        "\n".join(MARKUP)
    )
    assert list(map(html.unescape, re.findall("<td>([^<]*)</td>", table))) == MARKUP


def test_wandb_gets_one_row_a_step(tmp_path):
    logger = make_logger("wandb", tmp_path)
    with (writer := writer_for(quiet_trainer(logger=logger))).together():
        writer.scalar("a", 1)
        writer.histogram("b", torch.randn(9))
        writer.text("c", "<b>")
    [row] = wandb_rows(logger.experiment)
    assert row.keys() >= {"a", "b", "c"}


@pytest.mark.usefixtures("_unpatched")
def test_wandb_keeps_the_step_when_it_syncs_tensorboard(tmp_path):
    logger = make_logger("wandb", tmp_path, sync_tensorboard=True, prefix="p")
    writer_for(quiet_trainer(logger=logger)).scalar("a", 1, step=5)
    [row] = wandb_rows(logger.experiment)
    assert (row["global_step"], row["p-a"]) == (5, 1)


@pytest.mark.usefixtures("_unpatched")
def test_wandb_copies_our_tensorboard_events_once(tmp_path):
    run = make_logger("wandb", tmp_path, sync_tensorboard=True).experiment
    logger = make_logger("tensorboard", tmp_path)
    with (writer := writer_for(quiet_trainer(logger=logger))).together():
        writer.scalar("a", 1, step=5)
        writer.histograms({"b": torch.randn(9), "c": torch.randn(20)}, step=5)
    logger.finalize("success")
    rows = wandb_rows(run)  # the oldest release makes a row of each event
    [a], [b], [c] = ([row[name] for row in rows if name in row] for name in "abc")
    assert {row["global_step"] for row in rows} == {5}
    assert (a, sum(b["values"]), sum(c["values"])) == (1, 9, 20)


@pytest.fixture
def _unpatched():
    yield
    import wandb

    wandb.finish()
    wandb.tensorboard.unpatch()


def test_comets_buckets_are_filled_with_no_comb(comet):
    buckets = np.array(comet().values)
    counts = spread(histogram(torch.linspace(1, 100, 100_000), bins=8), buckets)
    inside = (buckets[:-1] >= 1) & (buckets[1:] <= 100)
    np.testing.assert_allclose(counts[inside], np.diff(buckets)[inside] * 100_000 / 99, atol=2)


@pytest.mark.parametrize("value", [-3e5, -0.7, 0.0, 2e-9, 1e16])
def test_a_constant_lands_in_the_bucket_that_comet_gives_it(comet, value):
    reference = comet()
    reference.add([value] * 4)
    found = histogram(torch.full((4,), value, dtype=torch.float64))
    assert spread(found, np.array(reference.values)).tolist() == reference.counts[:-1].tolist()


@given(values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_comets_buckets_keep_the_count_and_the_range(comet, values):
    buckets = np.array(comet().values)
    counts = spread(histogram(torch.tensor(values, dtype=torch.float64)), buckets)
    assert counts.sum() == len(values)
    assert counts.min() >= 0
    assert not counts[(buckets[1:] <= min(values)) | (buckets[:-1] > max(values))].any()


def test_mlflow_takes_names_that_look_like_paths(tmp_path):
    logger = make_logger("mlflow", tmp_path)
    writer = writer_for(quiet_trainer(logger=logger))
    writer.scalar("../a//b", 1)
    writer.text("/../c", "hello")
    logged = read_back(logger)
    assert logged.scalars == {"_/a/_/b": [(0, 1)]}
    assert logged.texts == {"_/_/c": [(0, "hello")]}
