"""A resumed fit keeps its settings, applies or refuses new ones, and harms no other run."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_ext.cli import main
from tests.cli.test_commands import BEST, RUN, fit
from tests.support.models import labelled_texts, write_csv

LAST = f"--ckpt_path={RUN}/checkpoints/last.ckpt"
MORE = "--trainer.max_epochs=2"


class Notes(Callback):
    FLAG = f"--trainer.callbacks+={__name__}.Notes"
    runs = []  # noqa: RUF012

    def __init__(self, mark: int = 0):
        self.mark = mark

    def on_train_start(self, trainer, pl_module):
        names = "accumulate_grad_batches", "gradient_clip_val", "log_every_n_steps"
        run = {name: getattr(trainer, name) for name in names}
        self.runs.append(run | {"mark": self.mark, "rows": trainer.datamodule.batch_size})


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_setting_is_kept_by_the_checkpoint_alone_and_a_new_one_is_applied():
    Notes.runs.clear()
    trainer = ["--trainer.accumulate_grad_batches=2", "--trainer.gradient_clip_val=0.5"]
    mark = "--trainer.callbacks.mark"
    fit(*trainer, "--trainer.log_every_n_steps=3", "--data.batch_size=8", Notes.FLAG, f"{mark}=7")
    shutil.copy(f"{RUN}/checkpoints/last.ckpt", "alone.ckpt")
    Path("part.yaml").write_text("trainer: {max_epochs: 2}")
    main(["fit", "--ckpt_path=alone.ckpt", "--config=part.yaml"])
    main(["fit", LAST, MORE, "--trainer.gradient_clip_val=2", Notes.FLAG, f"{mark}=9"])
    main(["fit", LAST, "--trainer.max_epochs=3"])
    first, *later = Notes.runs
    assert first["mark"] == 7
    assert later == [first, *[first | {"gradient_clip_val": 2, "mark": 9}] * 2]
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert (config["trainer"]["max_epochs"], config["ckpt_path"]) == (3, None)


def test_a_fit_that_cannot_do_what_is_asked_says_so_and_changes_no_file():
    fit("--model.dropout=0.1")
    write_csv("other.csv", labelled_texts(60, seed=1))
    before = files_of(RUN)
    same_folder = "--trainer.logger={class_path: lightning_ext.JSONLogger, init_args: {version: 0}}"
    for flags, message in [
        ([LAST], "train nothing: it ends after 1 epochs, and the checkpoint has had 1"),
        ([f"--ckpt_path={BEST}"], "train nothing"),
        ([LAST, MORE, "--trainer.max_steps=1"], "higher --trainer.max_steps"),
        (["--trainer.max_epochs=0"], "train nothing"),
        (["--trainer.limit_train_batches=0"], "train nothing"),
        ([LAST, MORE, "--model.learning_rate=1e-5"], "another --model.learning_rate"),
        ([LAST, MORE, "--model.dropout=0.4"], "another --model.dropout"),  # which is the default
        ([LAST, MORE, "--model=SequenceRegressor"], "another --model"),
        ([LAST, MORE, "--seed_everything=5"], "--seed_everything is 5"),
        ([LAST, MORE, "--data.val_fraction=0.5"], "--data.val_fraction is 0.5"),
        ([LAST, MORE, "--data.min_frequency=9"], "--data.min_frequency is 9"),
        ([same_folder], "holds an earlier run"),
        ([LAST, MORE, same_folder, "--data.train_file=other.csv"], "holds an earlier run"),
    ]:
        with pytest.raises(SystemExit, match=message):
            fit(*flags)
    assert [path.name for path in RUN.parent.iterdir()] == [RUN.name]

    fit(LAST, MORE, "--data.train_file=other.csv")
    assert files_of(RUN) == before
    assert torch.load("lightning_logs/version_1/checkpoints/best.ckpt")["epoch"] == 1
