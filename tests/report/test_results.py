"""Tables by class, entity and column, the confusion matrix, and calibration."""

import math

from tests.report.runs import (
    charts_of,
    new_run,
    page_of,
    sections_of,
    table_in,
    text_of,
    write_classes,
    write_full_run,
)

SCORES = ["precision", "recall", "f1", "support"]


def examples_of(page):
    return [[text for text, _ in row["examples"]] for row in charts_of(page, "details")[0]["rows"]]


def test_a_class_gets_its_examples_from_both_tables_of_mistakes_once():
    writer, folder = new_run()
    columns, worst = ["input", "label", "predicted"], ["x", "a", "b"]
    writer.table("val/per_class", ["class", "f1"], [["a", 0.1], ["b", 0.2]])
    writer.table("val/mistakes", columns, [worst])
    writer.table("val/mistakes_by_class", columns, [worst, ["y", "b", "a"]])
    page = page_of(folder)
    assert examples_of(page) == [["x", "y"], ["y", "x"]]
    assert sections_of(page) == ["validation"]


def test_classes_start_with_the_worst_and_a_table_that_is_cut_says_so():
    writer, folder = new_run()
    names = write_classes(writer, 600)
    page = page_of(folder)
    assert [row[0] for row in table_in(page, "Scores by class")[1:]] == names[:500]
    assert "the first 500 of 600 rows" in text_of(page)


def test_the_matrix_keeps_every_mistake_and_distinct_labels():
    writer, folder = new_run()
    write_classes(writer, 77)
    (_, *labels), *rows = table_in(page_of(folder), "Confusion matrix")
    assert labels == [row[0] for row in rows]
    assert labels[-1] == "52 other classes"
    assert len(set(labels)) == 26
    counts = [[int(cell or 0) for cell in row[1:]] for row in rows]
    assert sum(map(sum, counts)) - sum(counts[index][index] for index in range(25)) == 2 * 77
    assert [sum(row) for row in counts[:-1]] == list(range(27, 2, -1))


def test_a_class_that_does_not_occur_is_not_the_worst_and_an_absent_label_is_its_example():
    writer, folder = new_run()
    rows = [["unseen", 0, 0, 0, 0, 0.5, math.nan], ["joy", 0.5, 0.5, 0.5, 9, 0.3, 0.8]]
    writer.table("val/per_class", ["class", *SCORES, "threshold", "auroc"], rows)
    writer.table("val/mistakes", ["input", "label", "predicted"], [["x", "not joy", "joy"]])
    page = page_of(folder)
    _, joy, unseen = table_in(page, "Scores by class")
    assert (joy[0], joy[-2:], unseen[-1]) == ("joy", ["0.3", "0.8"], "NaN")
    assert examples_of(page) == [["x"], []]


def test_an_entity_type_gets_the_confusions_of_its_tags():
    writer, folder = new_run()
    writer.table("val/per_entity", ["type", *SCORES], [["LOC", 0.5, 0.5, 0.5, 4]])
    rows = [["B-LOC", "O", 2], ["I-LOC", "O", 1], ["I-LOC", "B-LOC", 5], ["B-PER", "B-LOC", 1]]
    writer.table("val/confusion", ["label", "predicted", "count"], rows)
    [details] = charts_of(page_of(folder), "details")[0]["rows"]
    assert (details["missed"], details["wrong"]) == ([["O", 3]], [["PER", 1]])


def test_columns_are_ranked_against_their_constant_and_not_by_their_unit():
    writer, folder = new_run()
    rows = [["price", 1000, 0.9, 5000, 9], ["stars", 0.9, 0.1, 1.0, 9], ["same", 0, None, 0, 9]]
    writer.table("test/per_column", ["column", "mae", "pearson", "constant_mae", "support"], rows)
    columns = ["input", "column", "target", "predicted", "error"]
    writer.table("test/mistakes", columns, [["x", "price", 1, 9, 8], ["y", "stars", 1, 4, 3]])
    page = page_of(folder)
    ranked = [(row[0], row[-1]) for row in table_in(page, "Scores by column")[1:]]
    assert ranked == [("stars", "0.9"), ("price", "0.2"), ("same", "NaN")]
    assert examples_of(page) == [["y"], ["x"], []]


def test_each_loader_has_results_of_its_own():
    writer, folder = new_run()
    for loader in range(2):
        writer.table(f"val/per_class/dataloader_idx_{loader}", ["class", "f1"], [["a", 0.5]])
    assert sections_of(page_of(folder)) == ["validation-loader-0", "validation-loader-1"]


def test_calibration_is_drawn_and_is_not_a_sample():
    page = page_of(write_full_run(steps=10))
    reliability, coverage = charts_of(page, "shares")
    assert reliability["notes"][1] == "Confidence 75.0%: 60.0% of 5 rows are right"
    assert coverage["notes"][2].startswith("Threshold 0.9 keeps 53.3% of the rows, and 100.0%")
    assert "test/coverage" not in text_of(page)
