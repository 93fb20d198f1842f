from pathlib import Path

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


def test_a_row_of_totals_is_left_out_if_it_is_called_so_and_else_refused():
    values = 1, 2, 3, 4, 5.5
    with pytest.raises(InputError, match=r"line 7: .* row of totals"):
        read_as("regression", rated(*values, 15.5))
    path = save(Path(rated(*values)).read_text() + "Total:,15.5\n")
    with pytest.warns(UserWarning, match=r"left out 1 row of totals \(line 7\)"):
        assert read_as("regression", path)[1] == [[value] for value in values]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,250", "-$3", "#DIV/0!"], [1250, -3, None]),
        (["1.250 €", "1\u202f000,5 €"], [1250, 1000.5]),
        (["1.250", "12.400", "3.000", "980"], [1250, 12400, 3000, 980]),
        (["1.250", "12.500", "3.000"], [1.25, 12.5, 3]),
        (["1,25,000", "\uff11\uff12\uff0e\uff15"], [125_000, 12.5]),
        (["1,250", *"1" * 1100, "4,5"], [1.25, *[1] * 1100, 4.5]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, numbers):
    assert read_as("regression", rated(*cells))[1] == [[number] for number in numbers]


def test_the_decimal_mark_of_training_reads_later_files_and_an_option_gives_it():
    trained = TextClassificationData(rated("4,5", "1"), task="regression", val_fraction=0)
    trained.setup("fit")
    data = TextClassificationData(rated(7, 8), test_file=save('text,rating\nhi,"1,250"', "b.csv"))
    data._follow("regression")
    data.load_state_dict(trained.state_dict())
    assert table_of(data)[1] == [[1.25]]
    assert read_as("regression", "b.csv", decimal_mark=".")[1] == [[1250]]


def test_two_currencies_or_another_column_than_the_one_trained_on_are_refused():
    with pytest.raises(InputError, match=r"numbers in \$, € in one column"):
        read_as("regression", rated("$3", "4 €"))
    data = TextClassificationData(rated(1, 2), save("text,size\nhi,3", "b.csv"), task="regression")
    with pytest.raises(InputError, match=r"no column 'rating'.*label_column"):
        data.val_dataloader()


def test_feature_sequences_take_numbers_from_every_source():
    features, targets = np.ones((3, 4, 2)), [[1.5, 2], [None, 3], [0, 1]]
    np.savez("a.npz", features=features, labels=np.array(targets, float))
    records = ({"features": [[1, 2]], "label": {"x": x, "y": y}} for x, y in targets)
    for source in (list(features), targets), "a.npz", save(json_lines(records), "a.jsonl"):
        assert table_of(FeatureSequenceData(source, source, task="regression"), "val")[1] == targets
    name = save("@classLabel false\n@targetLabel true\n@data\n1,2:3,4:0.5\n1:2:7\n", "a.ts")
    data = FeatureSequenceData(name, name, task="regression")
    assert table_of(data, "val") == (("value",), [[0.5], [7]])
