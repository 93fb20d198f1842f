"""What a release saved opens, gives the same outputs and resumes in every later one."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lightning_ext import MaskedLossModule, SequenceClassifier, StepGuard
from lightning_ext.cli import main
from lightning_ext.cli._resume import EarlierRun
from tests.callbacks.step_guard.models import Fragile
from tests.released.samples import QUIET, RUN, guarded_fit, outputs_of, states_of, train

FORMATS = sorted((Path(__file__).parent / "fixtures").iterdir())
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        pytest.param(path.parent, name, id=f"{folder.name}-{name}")
        for folder in FORMATS
        for path in sorted(folder.rglob("outputs.pt"))
        for name in torch.load(path)
    ],
)
def test_a_checkpoint_gives_its_outputs_and_resumes_as_it_did(folder, name):
    path, expected = folder / f"{name}.ckpt", torch.load(folder / "outputs.pt")[name]
    model = MaskedLossModule.load_from_checkpoint(path)
    torch.testing.assert_close(outputs_of(name, model), expected["saved"])

    trainer = train(name, model.train(), 3, path)
    assert trainer.global_step == 3 * torch.load(path)["global_step"]
    assert not torch.allclose(outputs_of(name, model), expected["saved"], atol=1e-4)
    if name not in ("pretrained", "frozen"):  # whose dropout depends on the random state
        torch.testing.assert_close(outputs_of(name, model), expected["resumed"], atol=1e-4, rtol=0)


@each_format
def test_a_plain_classifier_takes_the_architecture_of_the_checkpoint_that_it_resumes(folder):
    model = SequenceClassifier(dropout=0.0, token_dropout=0.0)
    train("default", model, 3, folder / "default.ckpt")
    expected = torch.load(folder / "outputs.pt")["default"]["resumed"]
    torch.testing.assert_close(outputs_of("default", model), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:StepGuard", "ignore:An input to")
@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_callbacks_go_on_from_their_state_and_a_bad_batch_replays(folder):
    def numbers(value):
        if isinstance(value, dict):
            value = [item for key, item in sorted(value.items()) if key != "format_version"]
        is_nested = isinstance(value, list | tuple)
        return [number for item in value for number in numbers(item)] if is_nested else [value]

    states = states_of(guarded_fit(2, folder / "more/callbacks.ckpt"))
    expected = torch.load(folder / "more/later_states.pt")
    assert states.keys() == expected.keys()
    for series in (state["series"] for state in expected.values() if "series" in state):
        series["loss"] = [pair for pair in series["loss"] if pair[0] != 31]  # a skipped step
    pairs = zip(numbers(states), numbers(expected), strict=True)
    # The losses depend on dropout, whose draws differ between releases of torch. Counts do not.
    same_draws = torch.__version__.startswith("2.13.")
    found, wanted = zip(*(p for p in pairs if same_draws or type(p[1]) is not float), strict=True)
    assert found == pytest.approx(wanted, rel=1e-3, nan_ok=True)
    assert math.isnan(StepGuard.replay(folder / "more/bad_batch.pt", Fragile()))


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [(row["text"], row["label"]) for row in rows], [float(r["probability"]) for r in rows]


@each_format
def test_a_run_folder_predicts_as_it_did_and_resumes_in_place(folder):
    shutil.copytree(folder / "run", RUN)
    shutil.copy(folder / "train.csv", ".")
    best, last = (f"--ckpt_path={RUN}/checkpoints/{name}.ckpt" for name in ("best", "last"))
    main(["predict", best, f"--data.predict_file={folder / 'new.csv'}", *QUIET])
    labels, probabilities = rows_of(folder / "predictions.csv")
    assert rows_of("predictions.csv") == (labels, pytest.approx(probabilities, abs=1e-5))

    metrics = Path(RUN, "metrics.jsonl")
    before = metrics.read_text()
    main(["fit", f"--config={RUN}/config.yaml", last, "--trainer.max_epochs=4"])
    assert metrics.read_text().startswith(before)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [line["step"] for line in lines if "val/loss" in line["scalars"]] == [6, 13, 20, 27]
    assert Path(RUN, "report.html").exists()


@pytest.mark.parametrize(("stored", "meant"), [("always", "always"), (True, None), (False, False)])
def test_an_earlier_runs_lowercase_keeps_its_meaning(stored, meant, capsys):
    data = {
        "class_path": "lightning_ext.TextClassificationData",
        "init_args": {"lowercase": stored},
    }
    checkpoint = {"lightning_ext_settings": {"format_version": 1, "data": data}}
    assert EarlierRun(checkpoint, None, {}).settings["data"]["init_args"].get("lowercase") == meant

    Path("config.yaml").write_text(yaml.safe_dump({"data": data}))
    with pytest.raises(SystemExit):
        main(["fit", "--config=config.yaml", "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]["lowercase"] == stored
