"""A folder that is used again shows the latest fit, and keeps all that the earlier one wrote."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

from lightning_ext import JSONLogger, writer_for
from lightning_ext.cli import main
from lightning_ext.report._run import read_run
from tests.released.samples import QUIET
from tests.report.runs import page_of, text_of
from tests.support.models import labelled_texts, write_csv
from tests.support.trainers import quiet_trainer

FOLDER = Path("runs/same")

pytestmark = pytest.mark.filterwarnings("ignore:.*(exists|is not empty)")


class Tagged(BoringModel):
    """All that it logs says which fit it is from."""

    def __init__(self, tag):
        super().__init__()
        self.tag = tag

    def training_step(self, batch, index):
        self.log_dict({"train/loss": float(self.tag), f"only_{self.tag}": 1.0})
        writer_for(self.trainer).histogram("values", torch.full((3,), float(self.tag)))
        writer_for(self.trainer).text("loss_check/findings", f"{self.tag} at {self.global_step}")
        return super().training_step(batch, index)

    def validation_step(self, batch, index):
        self.log("val/loss", float(self.tag))


def trainer_of(kind, epochs):
    return quiet_trainer(
        logger=kind(".", "runs", "same"),
        callbacks=[ModelCheckpoint(save_top_k=-1)],
        enable_checkpointing=True,
        max_epochs=epochs,
        limit_train_batches=2,
        limit_val_batches=1,
        log_every_n_steps=1,
    )


def tags_in(run):
    texts = [int(record["text"][0]) for record in run.summaries.texts["loss_check/findings"]]
    return run.scalars["train/loss"].values.tolist(), texts


@pytest.mark.parametrize("kind", [JSONLogger, CSVLogger])
def test_a_new_fit_in_a_used_folder_is_not_spliced_with_the_old_one(kind):
    trainer_of(kind, 3).fit(Tagged(1))
    before = (FOLDER / "summaries.jsonl").read_bytes()
    assert "An earlier fit" not in text_of(page_of(FOLDER))
    trainer_of(kind, 1).fit(Tagged(2))

    run = read_run(FOLDER)
    assert tags_in(run) == ([2, 2], [2, 2])
    assert "only_1" not in run.scalars
    assert [record["min"] for record in run.summaries.histograms["values"]] == [2, 2]
    assert run.checkpoint.file == "checkpoints/epoch=0-step=2-v1.ckpt"
    assert "An earlier fit" in text_of(page_of(FOLDER))
    assert (FOLDER / "summaries.jsonl").read_bytes().startswith(before)


def test_resuming_from_an_early_checkpoint_drops_the_later_steps_and_keeps_the_earlier():
    trainer_of(JSONLogger, 4).fit(Tagged(1))
    trainer_of(JSONLogger, 2).fit(Tagged(2), ckpt_path=FOLDER / "checkpoints/epoch=0-step=2.ckpt")
    run = read_run(FOLDER)
    assert run.scalars["train/loss"].values.tolist() == [1, 1, 2, 2]
    assert run.scalars["val/loss"].values.tolist() == [1, 2]
    assert run.checkpoint.step == 3
    assert "An earlier fit" not in text_of(page_of(FOLDER))


def test_evaluating_before_or_after_a_fit_or_going_on_with_it_replaces_nothing():
    trainer, model = trainer_of(JSONLogger, 1), Tagged(1)
    trainer.validate(Tagged(7), verbose=False)
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert read_run(FOLDER).scalars["val/loss"].values.tolist() == [7, 1, 1]
    trainer_of(JSONLogger, 1).validate(Tagged(8), verbose=False)
    assert read_run(FOLDER).scalars["val/loss"].values.tolist() == [8, 1, 1]


def test_a_line_cut_by_a_kill_and_deleted_files_cost_the_next_fit_nothing():
    trainer_of(JSONLogger, 3).fit(Tagged(1))
    for name in ("metrics.jsonl", "summaries.jsonl"):
        (FOLDER / name).write_bytes((FOLDER / name).read_bytes()[:-9])
    trainer_of(JSONLogger, 1).fit(Tagged(2))
    assert tags_in(read_run(FOLDER)) == ([2, 2], [2, 2])
    for name in ("metrics.jsonl", "summaries.jsonl"):
        (FOLDER / name).unlink()
    trainer_of(JSONLogger, 4).fit(Tagged(3))
    assert tags_in(read_run(FOLDER)) == ([3] * 8, [3] * 8)


def test_the_command_notes_a_restart_when_it_resumes_and_not_before():
    write_csv("train.csv", labelled_texts(40))
    run, fit = Path("lightning_logs/version_0"), ["fit", "--data.train_file=train.csv", *QUIET]
    main([*fit, "--trainer.max_epochs=1"])
    assert not (run / "restarts.jsonl").exists()
    main([*fit, "--trainer.max_epochs=2", f"--ckpt_path={run}/checkpoints/last.ckpt"])
    [record] = map(json.loads, (run / "restarts.jsonl").read_text().splitlines())
    assert (record["format_version"], record["step"]) == (2, 3)
    assert read_run(run).scalars["val/loss"].steps.tolist() == [1, 3]
