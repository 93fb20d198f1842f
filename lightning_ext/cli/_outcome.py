"""What the terminal shows when a run ends."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext._core import baselines, logged_keys as keys
from lightning_ext._lightning import datamodule_of
from lightning_ext.cli._breakdown import breakdowns, shown_score
from lightning_ext.cli._record import checkpoints, config_flag, run_folder, say, short, speaks
from lightning_ext.cli._report import report_on
from lightning_ext.cli._resume import early_stoppers, is_out_of_patience
from lightning_ext.data import SequenceData
from lightning_ext.modules import SECTION, read_checkpoint


def print_report(trainer: Trainer) -> None:
    """Write the report, and say where it is."""
    if speaks(trainer):
        say("Report", short(report_on(run_folder(trainer))))


def print_evaluation(trainer: Trainer, stage: str) -> None:
    """Print what follows Lightning's own table of scores after ``validate`` or ``test``."""
    _print_breakdowns(trainer, stage)
    warn_if_no_better(trainer, trainer.callback_metrics)
    print_report(trainer)


def print_outcome(trainer: Trainer, tested: Mapping[str, float]) -> None:
    """Print a fit's best checkpoint with its scores, the report, and the command to run next."""
    if not speaks(trainer):
        return
    print()
    if tested:
        _print_breakdowns(trainer, keys.TEST)
    for stopper in filter(is_out_of_patience, early_stoppers(trainer)):
        say(
            "Early stop",
            f"{stopper.monitor} has not improved in {stopper.wait_count} validation runs. To train "
            "on, resume with an EarlyStopping of more patience in --trainer.callbacks.",
        )
    if not (paths := checkpoints(trainer)):
        _print_scores(trainer, tested)
        print_report(trainer)
        return
    checkpoint = read_checkpoint(paths[0])
    _print_scores(trainer, checkpoint[SECTION]["validation_scores"])
    _print_scores(trainer, tested)
    say("Checkpoint", f"{short(paths[0])} (epoch {checkpoint['epoch']})")
    print_report(trainer)
    source = config_flag(trainer)
    if isinstance(data := datamodule_of(trainer), SequenceData):
        source = f"--data.predict{data._source_suffix} YOUR_FILE"
    say("Next", f"lightning-ext predict --ckpt_path {short(paths[0])} {source}")


def _print_scores(trainer: Trainer, scores: Mapping[str, float]) -> None:
    own = {name: s for name, s in scores.items() if f"/{keys.CONSTANT_PREFIX}" not in name}
    constants = {name: _constant_score(name, scores) for name in own}
    if known := [f"{name} {shown_score(s)}" for name, s in constants.items() if s is not None]:
        say("Baseline", f"a constant answer gets {', '.join(known)}")
    for name, score in own.items():  # scripts read these lines, so each holds a number alone
        say(name, shown_score(score), max(map(len, own)))
    warn_if_no_better(trainer, scores)


def _print_breakdowns(trainer: Trainer, stage: str) -> None:
    for table in breakdowns(run_folder(trainer), stage) if speaks(trainer) else ():
        print(table, end="\n\n")


def warn_if_no_better(trainer: Trainer, scores: Mapping[str, Any]) -> None:
    """Warn if the main score is what an answer that ignores the input would get, or nearly."""
    for stage in (keys.VAL, keys.TEST) if speaks(trainer) else ():
        names = (f"{stage}/{name}" for name in baselines.MAIN_SCORES)
        main = next((name for name in names if name in scores), None)
        if main is None or not (words := baselines.shortfall(_gain(main, scores))):
            continue
        macro_f1 = main.replace(keys.ACCURACY, keys.MACRO_F1)
        if macro_f1 in scores and _gain(macro_f1, scores) > baselines.MORE_THAN_CHANCE:
            continue  # it gives up some accuracy to find a rare class
        constant = _constant_score(main, scores) or 0.0
        warnings.warn(
            f"The model is {words} than a constant answer: {main} is "
            f"{shown_score(float(scores[main]))}, and a constant gets {shown_score(constant)}. "
            "Check the columns that were read, and that the inputs predict the targets.",
            stacklevel=1,
        )


def _constant_score(key: str, scores: Mapping[str, Any]) -> float | None:
    stage, _, name = key.partition("/")
    found = scores.get(f"{stage}/{keys.CONSTANT_PREFIX}{name}")
    return baselines.of_any_constant(name) if found is None else float(found)


def _gain(key: str, scores: Mapping[str, Any]) -> float:
    score, constant = float(scores[key]), _constant_score(key, scores)
    return baselines.gain(score, constant, higher_is_better=not key.endswith(keys.MAE))
