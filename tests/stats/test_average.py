import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st

from lightning_ext.stats._average import Averages, total_and_count

terms = st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 50)), min_size=1, max_size=40)


def average_of(terms, fold_every, **options):
    averages = Averages(**{"decay": None, "window": None} | options)
    for step, (total, count) in enumerate(terms):
        averages.note("x", step, torch.tensor(total, dtype=torch.float64), count)
        if step % fold_every == 0:
            averages.fold()
    averages.fold()
    return averages.series["x"].value


@given(terms, st.floats(0, 0.999), st.integers(1, 9))
def test_the_ema_is_pandas_ema_of_totals_over_that_of_counts(terms, decay, fold_every):
    total, count = pd.DataFrame(terms).ewm(alpha=1 - decay).mean().iloc[-1]
    assert average_of(terms, fold_every, decay=decay) == pytest.approx(total / count, abs=1e-9)


@given(terms, st.integers(1, 12), st.integers(1, 9))
def test_the_window_is_the_mean_of_its_elements(terms, window, fold_every):
    total, count = np.sum(terms[-window:], axis=0)
    assert average_of(terms, fold_every, window=window) == pytest.approx(total / count, abs=1e-9)


def test_a_value_changed_in_place_later_is_kept_as_it_was():
    value = torch.tensor(1.0)
    total, _ = total_and_count(value)
    value += 1
    assert total == 1


def test_half_precision_does_not_overflow():
    assert total_and_count(torch.full((10,), 60000.0, dtype=torch.float16)) == (600000, 10)
