import math
import re
import statistics
from pathlib import Path

import fsspec
import pytest
import yaml
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import CSVLogger

from lightning_ext import JSONLogger, StepGuard
from lightning_ext._utils.errors import InputError
from lightning_ext.cli import main
from lightning_ext.report import compare_runs, write_report
from lightning_ext.report._comparison import UNSET
from tests.report.runs import MARKUP, body_of, charts_of, run_of, sections_of, table_in, text_of
from tests.report.test_settings import Scheduled, fit

RUNS, SEEDS = "Scores of each run", "Scores over seeds"


def compared(*folders):
    return compare_runs(folders).read_text(encoding="utf-8")


def test_runs_are_ranked_and_only_the_settings_that_differ_are_shown():
    for width, error in ((8, 0.5), (16, 0.2), (32, 0.3)):
        run_of({"val_mae": [1, error]}, width=width, depth=2, log_dir=f"logs/{width}")
    page = compared("lightning_logs")
    assert [row[:4] for row in table_in(page, RUNS)] == [
        ["run", "outcome", "val_mae", "width"],
        ["version_1", "still improving", "0.2", "16"],
        ["version_2", "still improving", "0.3", "32"],
        ["version_0", "still improving", "0.5", "8"],
    ]
    assert "The best run by val_mae is version_1, with 0.2." in text_of(page)
    assert sections_of(page) == ["runs", "curves"]
    [chart] = charts_of(page, "curves")
    assert [line["y"] for line in chart["lines"]] == [[1, 0.5], [1, 0.2], [1, 0.3]]


def test_runs_that_differ_only_by_seed_get_a_mean_and_a_spread():
    scores = {0.1: [0.8, 0.9, 0.7], 0.2: [0.95, 0.5]}
    for rate, values in scores.items():
        for seed, value in enumerate(values):
            run_of({"val/accuracy": [0.1, value]}, lr=rate, seed=seed)
    page = compared("lightning_logs")
    assert [row[1:] for row in table_in(page, SEEDS)] == [
        ["n", "val/accuracy", "lr"],
        ["3", "0.8 ± 0.1", "0.1"],
        ["2", "0.725 ± 0.32", "0.2"],
    ]
    assert "is version_3, with 0.95. Over seeds the best is lr=0.1" in text_of(page)
    assert "its lead is within the spread" in text_of(page)
    for mean, values in zip(charts_of(page, "curves")[0]["means"], scores.values(), strict=True):
        expected = statistics.mean(values), statistics.stdev(values)
        assert (mean["y"][-1], mean["spread"][-1]) == pytest.approx(expected, 1e-4)


def test_runs_with_no_recorded_seed_are_not_taken_for_repeats():
    page = compared(run_of({"val/loss": [2, 1]}), run_of({"val/loss": [3, 2]}))
    assert "seeds" not in sections_of(page)
    assert "no setting that differs" in text_of(page)


def test_a_module_that_saves_no_hyperparameters_is_compared_by_what_it_used():
    for rate, seed in ((0.1, 0), (0.1, 1), (0.3, 0)):
        seed_everything(seed, verbose=False)
        fit(JSONLogger(), model=Scheduled(rate), max_epochs=1, log_every_n_steps=1)
    page = compared("lightning_logs")
    assert table_in(page, RUNS)[0][2:5] == ["learning_rate", "seed", "epochs run"]
    assert [row[0] for row in table_in(page, SEEDS)[1:]] == ["version_0, version_1", "version_2"]


def test_a_dead_run_is_last_and_is_not_silently_left_out_of_a_mean():
    dead = {"train/loss": [1, math.nan, math.nan], "val/accuracy": [0.5, 0.99, 0.99]}
    run_of(dead, seed=0)
    run_of({"train/loss": [1, 0.5, 0.2], "val/accuracy": [0.5, 0.6, 0.7]}, seed=1)
    page = compared("lightning_logs")
    _, _, last = table_in(page, RUNS)
    assert last[:3] == ["version_0", "dead by step 19", "NaN"]
    assert table_in(page, SEEDS)[1][2] == "0.7 (n=1)"


def test_runs_of_either_logger_with_nothing_in_common_are_compared():
    (logger := CSVLogger("other")).log_metrics({"reward": 1.0}, step=0)
    logger.save()
    (empty := JSONLogger("other", "empty")).log_hyperparams(dict.fromkeys("abcdefg", 1))
    page = compared(run_of({"val/loss": [2, 1]}), logger.log_dir, empty.log_dir)
    assert [row[0] for row in table_in(page, RUNS)[1:]] == [
        "lightning_logs",
        "other/lightning_logs",
        "other/empty",
    ]
    assert len(table_in(page, "Settings that differ")) == 8


def test_a_run_that_recorded_no_optimizer_does_not_differ_in_it():
    for logger in (JSONLogger("a"), CSVLogger("b")):
        fit(logger, max_epochs=1, log_every_n_steps=1)
    assert "no setting that differs" in text_of(compared("a", "b"))


def test_a_callback_that_one_run_lacks_is_one_difference_and_comes_last():
    guards = [StepGuard()], [StepGuard(max_saved_batches=3)], []
    for index, callbacks in enumerate(guards):
        (logger := JSONLogger()).log_hyperparams({"width": index})
        fit(logger, *callbacks, max_epochs=1, log_every_n_steps=1)
    header, *rows = table_in(compared("lightning_logs"), RUNS)
    assert header[2:6] == ["width", "StepGuard.max_saved_batches", "StepGuard", "epochs run"]
    assert [row[3:5] for row in rows] == [["10", "on"], ["3", "on"], [UNSET, UNSET]]


def test_a_group_that_records_no_value_of_its_own_has_the_optimizers():
    for own in ({"weight_decay": 0.5}, {}):
        setup = {"model": "M", "weight_decay": 0.1, "groups": {"head": {"eps": 1.0} | own}}
        (run_of({"val/loss": [2, 1]}) / "setup.yaml").write_text(yaml.safe_dump(setup))
    columns = [row[3] for row in table_in(compared("lightning_logs"), RUNS)]
    assert columns == ["weight_decay of head", "0.5", "0.1"]


def test_a_run_links_to_its_report_if_it_has_one():
    first, second = (run_of({"val/loss": [2, 1]}, name="a #b") for _ in range(2))
    write_report(first)
    page = compare_runs([first, second], "pages/runs.html").read_text(encoding="utf-8")
    assert re.findall('<a href="(.*?)"', body_of(page)) == ["../a%20%23b/version_0/report.html"]


def test_secrets_stay_hidden_and_text_stays_text():
    for index in range(2):
        run_of({f"val/{MARKUP}": [1, 2]}, api_key=f"abc{index}x", note=MARKUP * index)
    page = compared("lightning_logs")
    assert "abc1x" not in page
    assert "<img src=x" not in page


def test_too_few_runs_or_a_folder_that_is_none_say_what_to_pass():
    folder = run_of({"loss": [1]})
    for folders in ([], [folder, folder.resolve()], str(folder)):
        with pytest.raises(InputError, match="two runs or more"):
            compare_runs(folders)
    with pytest.raises(InputError, match="nowhere does not exist"):
        compare_runs([folder, "nowhere"])


def test_the_command_takes_paths_and_urls(capsys, tmp_path):
    first, second = run_of({"val/loss": [2, 1]}), run_of({"val/loss": [3, 2]})
    url = f"memory://{tmp_path.name}/far"
    fsspec.filesystem("memory").put(str(second), url, recursive=True)
    main(["compare", str(first), "--output", "pages/both.html", url])
    assert "both.html" in capsys.readouterr().out
    rows = table_in(Path("pages/both.html").read_text(encoding="utf-8"), RUNS)
    assert [row[0].rpartition("/")[2] for row in rows[1:]] == ["version_0", "far"]
