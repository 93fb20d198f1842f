"""The best checkpoint of an ordinary LightningModule's run."""

import shutil
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

from lightning_ext.report import write_report
from lightning_ext.report._run import read_run
from lightning_ext.writers import JSONLogger, writer_for
from tests.report.runs import body_of, charts_of, page_of
from tests.support.trainers import quiet_trainer


class BestInTheMiddle(BoringModel):
    def on_validation_epoch_end(self):
        self.log("val_loss", [3.0, 1.0, 2.0][self.current_epoch])
        writer_for(self.trainer).table("val/mistakes", ["input"], [[f"epoch {self.current_epoch}"]])

    def on_train_batch_end(self, outputs, batch, index):
        self.log("wobble", float(abs(self.global_step - 5)))


class TwoOptimizers(BestInTheMiddle):
    automatic_optimization = False

    def training_step(self, batch, index):
        for _ in range(2):  # global_step then runs at twice the loggers' pace
            self.optimizers().step()


class MakesAFolderWhenLoaded(Callback):
    def __reduce__(self):
        return Path.mkdir, (Path("loaded"),)

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["extra"] = self


def fit(*callbacks, model=BestInTheMiddle, logger=JSONLogger, **options):
    trainer = quiet_trainer(
        logger=logger("runs"),
        callbacks=list(callbacks),
        enable_checkpointing=True,
        max_epochs=3,
        limit_train_batches=4,
        limit_val_batches=1,
        log_every_n_steps=1,
        **options,
    )
    trainer.fit(model())
    return Path(trainer.log_dir)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({}, {"logger": CSVLogger, "accumulate_grad_batches": 2}),
        ({"filename": "best", "save_last": True}, {"model": TwoOptimizers}),
        ({"save_top_k": -1, "save_on_train_epoch_end": False}, {}),
        ({"monitor": "wobble", "every_n_train_steps": 1, "filename": "a/{wobble}"}, {}),
    ],
)
def test_the_mark_is_on_the_monitored_curves_best_point_even_after_a_move(saving, options):
    saver = ModelCheckpoint(**{"monitor": "val_loss"} | saving)
    folder = fit(saver, **options)
    run = read_run(Path(shutil.move(folder, "moved")))
    curve = run.scalars[saver.monitor]
    assert run.checkpoint.step == curve.steps[curve.values.argmin()]
    assert run.checkpoint.score == curve.values.min()
    assert saver.best_model_path.endswith(str(Path(run.checkpoint.file)))
    marks = charts_of(page_of("moved"), "curves")[0]["marks"]
    assert [(mark["step"], mark["label"]) for mark in marks] == [
        (run.checkpoint.step, "best checkpoint")
    ]


@pytest.mark.parametrize(
    ("saving", "step"),
    [
        ({"every_n_train_steps": 5}, 9),
        ({"every_n_train_steps": 4}, 11),
        ({"save_on_train_epoch_end": False}, 11),
    ],
)
def test_a_checkpoint_is_at_the_last_step_that_went_into_it(saving, step):
    checkpoint = read_run(fit(ModelCheckpoint(**saving))).checkpoint
    assert checkpoint.file.endswith(f"step={step + 1}.ckpt")
    assert checkpoint.step == step


def test_validation_results_are_those_of_the_best_checkpoint():
    body = body_of(write_report(fit(ModelCheckpoint(monitor="val_loss"))).read_text("utf-8"))
    assert "<span>val_loss</span><b>1</b>" in body
    assert [f"epoch {epoch}</td>" in body for epoch in range(3)] == [False, True, False]


def test_a_checkpoint_chosen_by_no_metric_is_not_called_the_best():
    checkpoint = read_run(fit()).checkpoint
    assert (checkpoint.title, checkpoint.step) == ("Last saved checkpoint", 11)


def test_a_checkpoint_that_holds_objects_is_placed_by_its_name_and_never_run():
    checkpoint = read_run(
        fit(ModelCheckpoint(monitor="val_loss"), MakesAFolderWhenLoaded())
    ).checkpoint
    assert (checkpoint.title, checkpoint.step) == ("Last saved checkpoint", 7)
    assert not Path("loaded").exists()


def test_a_half_written_checkpoint_is_passed_over():
    folder = fit(ModelCheckpoint(monitor="val_loss", save_last=True))
    last = folder / "checkpoints" / "last.ckpt"
    last.write_bytes(last.read_bytes()[:500])
    assert read_run(folder).checkpoint.score == 1
