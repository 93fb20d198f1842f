"""What the terminal shows when a run ends."""

from lightning.pytorch import Trainer

from lightning_ext._lightning import datamodule_of
from lightning_ext.cli._record import checkpoints, config_flag, run_folder, say, short, speaks
from lightning_ext.cli._report import report_on
from lightning_ext.cli._resume import early_stoppers, is_out_of_patience
from lightning_ext.data import SequenceData
from lightning_ext.modules import SECTION, read_checkpoint


def print_report(trainer: Trainer) -> None:
    """Write the report, and say where it is."""
    if speaks(trainer):
        say("Report", short(report_on(run_folder(trainer))))


def print_outcome(trainer: Trainer) -> None:
    """Print a fit's best checkpoint with its scores, the report, and the command to run next."""
    if not speaks(trainer):
        return
    print()
    for stopper in filter(is_out_of_patience, early_stoppers(trainer)):
        say(
            "Early stop",
            f"{stopper.monitor} has not improved in {stopper.wait_count} validation runs. To train "
            "on, resume with an EarlyStopping of more patience in --trainer.callbacks.",
        )
    if not (paths := checkpoints(trainer)):
        print_report(trainer)
        return
    checkpoint = read_checkpoint(paths[0])
    for name, score in checkpoint[SECTION]["validation_scores"].items():
        say(name, f"{score:.4f}")
    say("Checkpoint", f"{short(paths[0])} (epoch {checkpoint['epoch']})")
    print_report(trainer)
    source = config_flag(trainer)
    if isinstance(data := datamodule_of(trainer), SequenceData):
        source = f"--data.predict{data._source_suffix} YOUR_FILE"
    say("Next", f"lightning-ext predict --ckpt_path {short(paths[0])} {source}")
