import numpy as np
import pytest

from lightning_ext import FeatureSequenceData, InputError, TextClassificationData
from lightning_ext.text import DataSpec
from tests.data.support import delimited, json_lines, read_as, save, save_csv, table_of


def rated(*values):
    return save_csv([("text", "rating"), *((f"row number {i}", v) for i, v in enumerate(values))])


@pytest.mark.parametrize("seed", range(6))
def test_numbers_with_gaps_come_back_by_name_in_their_own_units(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(-80_000, 80_000, (50, 3)) / 8
    values[rng.random(values.shape) < 0.2] = np.nan
    marks = str.maketrans(".,", ",.") if seed % 2 else {}

    def written(name, order):
        spelled = [["" if v != v else f"{v:,}".translate(marks) for v in r[order]] for r in values]
        rows = [(i, f"a text, number {i}", *row) for i, row in enumerate(spelled)]
        return save(delimited([("id", "text", *np.array(list("abc"))[order]), *rows], ";"), name)

    files = written("a.csv", [0, 1, 2]), written("b.csv", [2, 0, 1])
    data = TextClassificationData(*files, label_column=list("abc"), task="regression")
    labels, rows = table_of(data, "val")
    assert labels == tuple("abc")
    np.testing.assert_array_equal(np.array(rows, float), values)
    spec = data.complete_spec(DataSpec())
    np.testing.assert_allclose(spec.target_mean, np.nanmean(values, 0))
    np.testing.assert_allclose(spec.target_std, np.nanstd(values, 0))


def test_the_statistics_leave_out_the_validation_rows_which_span_the_range():
    data = TextClassificationData(rated(*range(200)), task="regression")
    train, val = (np.array(table_of(data, split)[1]) for split in ("train", "val"))
    assert data.complete_spec(DataSpec()).target_mean == pytest.approx((train.mean(),))
    assert np.bincount(val[:, 0].astype(int) // 20).tolist() == [2] * 10


def test_the_column_of_numbers_is_found_among_ids_and_classes():
    rows = [(i, f"some text {i}", "ab"[i % 2], i / 4) for i in range(8)]
    name = save_csv([("id", "text", "label", "score"), *rows])
    assert read_as("regression", name) == (("score",), [[i / 4] for i in range(8)])


def test_numbers_with_no_name_get_one():
    assert read_as("regression", (["a", "b"], [1.5, None])) == (("value",), [[1.5], [None]])
    assert read_as("regression", (["a", "b"], np.eye(2))) == (("0", "1"), [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("good", "'good' is not a number.*SequenceClassifier"),
        ("inf", "not a number"),
        ("1_0", "not a number"),
        ("1e99", "too large"),
        ("1,250", "could be 1.25 or 1250"),
    ],
)
def test_a_bad_cell_is_refused_with_its_line(cell, message):
    with pytest.raises(InputError, match=f"line 4: in 'rating', .*{message}"):
        read_as("regression", rated(1, 2, cell))


def test_a_column_with_no_number_is_refused_and_a_constant_one_is_not_scaled():
    with pytest.raises(InputError, match="no number for 'rating'"):
        read_as("regression", rated("NA", ""))
    data = TextClassificationData(rated(3, 3, 3), task="regression", val_fraction=0)
    assert data.complete_spec(DataSpec()).target_std == (1,)


def test_a_row_of_totals_is_reported():
    with pytest.warns(UserWarning, match="line 7: .* row of totals"):
        read_as("regression", rated(1, 2, "", 4, 5.5, 12.5))


def test_feature_sequences_take_numbers_from_every_source():
    features, targets = np.ones((3, 4, 2)), [[1.5, 2], [None, 3], [0, 1]]
    np.savez("a.npz", features=features, labels=np.array(targets, float))
    records = ({"features": [[1, 2]], "label": {"x": x, "y": y}} for x, y in targets)
    for source in (list(features), targets), "a.npz", save(json_lines(records), "a.jsonl"):
        assert table_of(FeatureSequenceData(source, source, task="regression"), "val")[1] == targets
    name = save("@classLabel false\n@targetLabel true\n@data\n1,2:3,4:0.5\n1:2:7\n", "a.ts")
    data = FeatureSequenceData(name, name, task="regression")
    assert table_of(data, "val") == (("value",), [[0.5], [7]])
