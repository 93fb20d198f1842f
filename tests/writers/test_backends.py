"""Every kind of value reaches every backend, and is read back from that backend's own files."""

import math
import random
import warnings

import numpy as np
import pytest
import torch

from lightning_ext.stats import histogram
from lightning_ext.writers import writer_for
from tests.support.backends import BACKENDS, make_logger, read_back
from tests.support.trainers import quiet_trainer

VALUES = np.random.default_rng(0).normal(size=5000)
PIXELS = np.random.default_rng(0).integers(100, 140, size=(5, 7, 3), dtype=np.uint8)
MARKUP = "<script>alert(1)</script> | **bold** _a_ `x` ``` [a](b) $x$ &amp; \\ é 中\nsecond line"
AWKWARD = {
    "constant": torch.full((9,), 1e16),
    "tiny": torch.tensor([-1e-15, 1e-15, 2e-15]),
    "huge": torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64),
    "partly_finite": torch.tensor([1.0, 2.0, math.inf, math.nan]),
    "all_nan": torch.full((3,), math.nan),
    "empty": torch.zeros(0),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("backends"))
        loggers = [make_logger(backend, ".", prefix="p") for backend in BACKENDS]
        for logger in loggers:
            _ = logger.experiment
        writer = writer_for(quiet_trainer(logger=loggers))
        before = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="lightning_ext")
            with writer.together():
                writer.scalars({"a/loss": torch.tensor(0.5), "a/nan": math.nan}, step=7)
                writer.histogram("a/weights", torch.tensor(VALUES), step=7)
                writer.histogram("a/fine", histogram(torch.tensor(VALUES), bins=1500), step=7)
                writer.histograms(AWKWARD, step=7)
                writer.image("a/picture", PIXELS, step=7)
                writer.text("a/note", MARKUP, step=7)
                writer.text("a/twice", "first", step=7)
                writer.text("a/twice", "second", step=7)
                writer.table("a/table", ["input", "n"], [[MARKUP, 1], ["b", 2.5]], step=7)
            writer.scalar("a/loss", 0.25, step=3)
            writer.scalars({"head[0]": 1, "损失": 2, "精度": 3}, step=8)
            for step in range(200):
                writer.scalar("long", step, step=step)
        after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return dict(zip(BACKENDS, map(read_back, loggers), strict=True)), before == after


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def found(written, backend):
    """Look a series up under the prefix that the backend gives to its own scalars."""
    prefix = "p_" if backend == "comet" else "p-"
    return lambda kind, name: getattr(written[0][backend], kind).get(prefix + name, [])


def test_scalars_arrive_even_for_an_earlier_step(found):
    assert sorted(found("scalars", "a/loss")) == [(3, 0.25), (7, 0.5)]
    assert found("scalars", "long") == [(step, step) for step in range(200)]


def test_a_nan_stays_a_nan(found):
    [(step, value)] = found("scalars", "a/nan")
    assert step == 7
    assert math.isnan(value)


def test_unusual_names_stay_apart(written, backend):
    series = written[0][backend].scalars
    at_eight = [points for name, points in series.items() if "long" not in name]
    assert sorted(v for points in at_eight for step, v in points if step == 8) == [1, 2, 3]


@pytest.mark.parametrize("name", ["a/weights", "a/fine"])
def test_histograms_match_numpy(found, backend, name):
    [(step, (edges, counts))] = found("histograms", name)
    expected = np.histogram(VALUES, bins=np.r_[-np.inf, edges[1:-1], np.inf])[0]
    assert step == 7
    assert counts.sum() == len(VALUES)
    if backend == "comet":  # its buckets are not our bins
        assert np.abs(counts.cumsum() - expected.cumsum()).max() < 0.005 * len(VALUES)
    else:
        np.testing.assert_array_equal(counts, expected)
        np.testing.assert_allclose(edges[[0, -1]], [VALUES.min(), VALUES.max()])


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tensors_keep_their_finite_count(found, name):
    total = sum(bins.counts.sum() for _, bins in found("histograms", name))
    assert total == AWKWARD[name].isfinite().sum()


def test_pixels_arrive_unchanged(found):
    [(step, pixels)] = found("images", "a/picture")
    assert step == 7
    np.testing.assert_array_equal(pixels, PIXELS)


def test_text_arrives_unchanged(found):
    assert found("texts", "a/note") == [(7, MARKUP)]


def test_two_texts_of_one_step_are_both_shown(found, backend):
    texts = [text for _, text in found("texts", "a/twice")]
    if backend in ("tensorboard", "wandb"):  # they show one value a step
        assert texts[-1] == "first\n\nsecond"
    else:
        assert sorted(texts) == ["first", "second"]


def test_tables_arrive_unchanged(found):
    [(step, table)] = found("tables", "a/table")
    assert (step, table.columns) == (7, ["input", "n"])
    assert [list(map(str, row)) for row in table.rows] == [[MARKUP, "1"], ["b", "2.5"]]


def test_histograms_add_no_columns_but_their_non_finite_counts(written, backend, found):
    assert found("scalars", "all_nan/nan_count") == [(7, 3)]
    assert found("scalars", "partly_finite/inf_count") == [(7, 1)]
    assert len(written[0][backend].scalars) == 6 + 3


def test_writing_leaves_random_state_alone(written):
    assert written[1]
