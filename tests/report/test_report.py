import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_ext._utils.errors import InputError
from lightning_ext.report import write_report
from lightning_ext.report._logs import Restarts, Series, read_scalars
from lightning_ext.report._run import read_run, read_settings
from lightning_ext.writers import JSONLogger
from tests.report.runs import (
    MARKUP,
    body_of,
    charts_of,
    data_of,
    new_run,
    page_of,
    sections_of,
    write_full_run,
)

FIXTURE = Path(__file__).parent / "fixtures" / "format_1"
EVERY_PART = [
    "findings",
    "loss",
    "training",
    "test",
    "metrics",
    "gradient-flow",
    "layers",
    "samples",
    "settings",
]


def test_both_loggers_give_the_same_charts_with_or_without_a_prefix():
    pages = []
    for logger in (JSONLogger("a"), CSVLogger("b"), CSVLogger("c", prefix="my-run")):
        torch.manual_seed(0)
        pages.append(page_of(write_full_run(logger)))
        assert sections_of(pages[-1]) == EVERY_PART
    assert data_of(pages[0]) == data_of(pages[1]) == data_of(pages[2])


def test_parts_with_no_data_are_left_out():
    writer, folder = new_run()
    writer.scalar("reward", 1.0)
    assert sections_of(page_of(folder)) == ["metrics"]


def test_a_run_that_has_only_started_shows_its_settings():
    (logger := CSVLogger(".")).log_hyperparams({"width": 3})
    page = page_of(logger.log_dir)
    assert sections_of(page) == ["settings"]
    assert "Nothing has been logged yet" in page


def test_users_text_is_escaped_in_the_markup_and_whole_in_the_data():
    page = page_of(write_full_run(text=MARKUP + "</script>"))
    assert "<img src=x" not in page
    assert page.count("</script>") == 3
    assert charts_of(page, "flow")[0]["layers"][0] == MARKUP + "</script>"


@pytest.mark.parametrize("kind", [JSONLogger, CSVLogger])
def test_a_file_cut_anywhere_gives_only_true_values(kind):
    folder = write_full_run(kind("runs"), steps=20)
    whole = read_run(folder)
    files = {file: file.read_bytes() for file in folder.glob("*.*")}
    for share in np.linspace(0, 1, 97):
        for file, content in files.items():
            file.write_bytes(content[: int(len(content) * share)])
        run = read_run(folder)
        for name, series in run.scalars.items():
            np.testing.assert_array_equal(
                series.steps, whole.scalars[name].steps[: len(series.steps)]
            )
            np.testing.assert_array_equal(
                series.values, whole.scalars[name].values[: len(series.steps)]
            )
        for name, records in run.summaries.histograms.items():
            assert records == whole.summaries.histograms[name][: len(records)]
        if share == 0.75:
            page = page_of(folder)
            assert "loss" in sections_of(page)
            assert "The last line of summaries.jsonl is unfinished" in page
    assert "is unfinished" not in body_of(page_of(folder))


def test_steps_that_a_resume_repeats_show_their_later_values():
    writer, folder = new_run()
    for value, steps in ((1, [0, 1, 2]), (2, [1, 2, 3])):
        for step in steps:
            writer.scalar("loss", value, step=step)
            writer.histogram("h", torch.tensor([float(value)]), step=step)
    curves, distribution = data_of(page_of(folder))["items"]
    assert curves["lines"][0]["x"] == distribution["x"] == [0, 1, 2, 3]
    assert curves["lines"][0]["y"] == distribution["quantiles"][3] == [1, 2, 2, 2]


@pytest.mark.parametrize("note", [None, "a, b"])
def test_a_csv_file_is_read_as_pandas_reads_it(note):
    pandas = pytest.importorskip("pandas")
    logger, random = CSVLogger("."), np.random.default_rng(0)
    for step in range(300):
        names = random.choice(["a", "loss", "t", "z"], random.integers(1, 5), replace=False)
        logger.log_metrics(
            {str(n): random.normal() * 10.0 ** random.integers(-9, 9) for n in names}, step // 2
        )
    logger.log_metrics({"z": math.inf, "note": note}, 150)
    logger.save()
    table = pandas.read_csv(Path(logger.log_dir, "metrics.csv")).groupby("step").last()
    scalars = read_scalars(Path(logger.log_dir), Restarts([]))
    assert sorted(scalars) == ["a", "loss", "t", "z"]
    for name, series in scalars.items():
        np.testing.assert_array_equal(series.steps, table[name].dropna().index)
        np.testing.assert_allclose(series.values, table[name].dropna(), rtol=1e-6)


def test_values_that_are_not_numbers_are_passed_over():
    for logger in (JSONLogger("a"), CSVLogger("b")):
        logger.log_metrics({"loss": 1, "note": "a,\n'b'", "many": {"x": 1}, "none": None}, step=4)
        logger.save()
        assert list(read_scalars(Path(logger.log_dir), Restarts([]))) == ["loss"]


def test_a_long_run_is_thinned_but_keeps_its_ends_its_spike_and_its_first_nan():
    writer, folder = new_run()
    for step in range(400):
        writer.histogram("h", torch.tensor([1.0, math.nan if step == 123 else 2.0]), step=step)
    rows = (f"{ {777: 50.0, 12_345: math.nan}.get(step, 1.0) },{step}\n" for step in range(20_000))
    (folder / "metrics.csv").write_text("loss,step\n" + "".join(rows))
    page = page_of(folder)
    curves, _, distribution = data_of(page)["items"]
    raw = curves["lines"][0]
    assert len(raw["x"]) < 3100
    assert (raw["x"][0], raw["x"][-1], curves["marks"][0]["step"]) == (0, 19_999, 12_345)
    assert raw["y"][raw["x"].index(777)] == 50
    assert len(distribution["x"]) < 100
    assert (distribution["x"][0], distribution["x"][-1]) == (0, 399)
    assert [mark["step"] for mark in distribution["marks"]] == [123]
    assert "h first logged them at step 123" in page
    assert "loss first logged them at step 12,345" in page


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=200), st.integers(2, 40))
def test_thinning_keeps_real_points_and_the_extremes(values, points):
    values = np.array(values)
    thin = Series(np.arange(len(values)), values).thinned(points)
    np.testing.assert_array_equal(thin.values, values[thin.steps])
    assert (thin.values.min(), thin.values.max()) == (values.min(), values.max())
    assert len(thin.steps) <= points + 2


def test_a_moving_average_of_any_name_shows_that_it_left_out_a_nan():
    writer, folder = new_run()
    writer.scalars({"gate": 0.5, "gate_non_finite": 1}, step=7)
    assert "gate first logged them at step 7" in page_of(folder)


def test_smoothing_is_a_trailing_mean_that_recovers_from_a_nan_or_a_blow_up():
    values = np.array([2, 4, math.nan, 1e30, 1, 3, 5])
    smooth = Series(np.arange(7), values).smoothed(2)
    np.testing.assert_array_equal(smooth.values, [2, 3, math.nan, 1e30, 5e29, 2, 4])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train/loss", "val/loss"),
        ("train_loss_step", "val_loss/dataloader_idx_0"),
        ("loss", "valid_loss"),
        ("Loss/train", "Loss/validation"),
        ("train_ce_loss", "val_ce_loss"),
    ],
)
def test_the_loss_is_found_by_any_usual_name_and_smoothed(train, val):
    writer, folder = new_run()
    for step in range(50):
        writer.scalars(dict.fromkeys([train, val, "train/kl_loss_weight"], 1.0), step=step)
    loss, *others = charts_of(page_of(folder), "curves")
    roles = {line["name"]: line["role"] for line in loss["lines"]}
    assert roles == {train: "raw", "mean of the last 5 points": "train", val: "val"}
    assert [chart["title"] for chart in others] == ["train/kl_loss_weight"]


def test_pictures_that_are_missing_or_too_many_are_named():
    writer, folder = new_run()
    writer.image("lost", torch.rand(4, 4))
    shutil.rmtree(folder / "images")
    for index in range(14):
        writer.image(f"noise{index}", torch.rand(3, 500, 500))
    body = body_of(page_of(folder))
    assert "too large for this page: lost, noise" in body
    assert "data:image/jpeg" in body
    assert len(body) < 2_100_000


def test_settings_are_read_without_running_them_and_hide_secrets(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "seed: 1\nmodel: {class_path: a.B, init_args: {sizes: [1, 2], unset: null, pad_token: P}}\n"
        "trainer: {logger: [{api_key: abc, uri: 'https://me:abc@example.invalid/x'}]}\n"
    )
    (tmp_path / "hparams.yaml").write_text("a: !!python/object/apply:os.mkdir [made]\nb: &b [*b]\n")
    assert read_settings(tmp_path, {}) == {
        "model": {"class": "a.B", "sizes": "[1, 2]", "pad_token": "P"},
        "trainer": {
            "logger.0.api_key": "(hidden)",
            "logger.0.uri": "https://(hidden)@example.invalid/x",
        },
        "general": {"seed": "1"},
        "hyperparameters": {"a": "os.mkdir"},
    }
    assert not Path("made").exists()


def test_a_folder_of_format_1_still_opens(tmp_path):
    page = write_report(FIXTURE, tmp_path).read_text(encoding="utf-8")
    assert sections_of(page) == EVERY_PART
    run = read_run(FIXTURE)
    assert run.scalars["val/accuracy"].values.tolist() == [0.9]
    assert sum(run.summaries.histograms["weights/head.weight"][0]["counts"]) == 500


@pytest.mark.parametrize("name", ["metrics.jsonl", "summaries.jsonl"])
def test_a_newer_format_is_refused(name, tmp_path):
    (tmp_path / name).write_text(json.dumps({"format_version": 99}) + "\n")
    with pytest.raises(InputError, match=f"{name} has format version 99.*Upgrade"):
        write_report(tmp_path)


def test_the_output_goes_where_it_is_told_and_never_over_a_log(tmp_path):
    folder = write_full_run(steps=10)
    assert write_report(str(folder)) == folder / "report.html"
    assert write_report(folder, "new/page.html") == Path("new/page.html")
    assert list(Path("new").iterdir()) == [Path("new/page.html")]
    with pytest.raises(InputError, match=r"end in \.html"):
        write_report(folder, folder / "metrics.jsonl")
    with pytest.raises(InputError, match="Cannot write"):
        write_report(folder, "new/page.html/below.html")


def test_a_folder_that_is_not_a_run_says_what_to_pass():
    folder = write_full_run(steps=10)
    (board := TensorBoardLogger("board")).save()
    board.finalize("success")
    for wrong, message in [
        ("nowhere", "does not exist"),
        (folder / "metrics.jsonl", "is a file"),
        ("runs", "such as .*version_0"),
        (board.log_dir, "add one of them"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(wrong)


@pytest.mark.parametrize("content", ["loss;step\n1;0\n", "loss,step\n1,0\n2\n", "loss,step\n1,x\n"])
def test_a_csv_file_that_was_changed_is_refused_by_line(content, tmp_path):
    (tmp_path / "metrics.csv").write_text(content)
    with pytest.raises(InputError, match=r"Line \d of .*metrics.csv"):
        write_report(tmp_path)
