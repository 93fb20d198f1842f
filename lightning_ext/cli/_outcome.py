"""What the terminal shows when a run ends."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext._core import logged_keys as keys
from lightning_ext._lightning import datamodule_of
from lightning_ext.cli._breakdown import breakdowns
from lightning_ext.cli._record import checkpoints, config_flag, run_folder, say, short, speaks
from lightning_ext.cli._report import report_on
from lightning_ext.cli._resume import early_stoppers, is_out_of_patience
from lightning_ext.data import SequenceData
from lightning_ext.modules import SECTION, read_checkpoint

# The first of these that a run has is its main score.
_MAIN_SCORES = (keys.ENTITY_F1, keys.MICRO_F1, keys.ACCURACY, keys.MAE)
_ALWAYS = {keys.ENTITY_F1: 0.0, keys.MICRO_AUROC: 0.5, keys.MACRO_AUROC: 0.5}
_SLIGHT_GAIN = 0.05
_BY_CHANCE = 0.35  # guessing at random gains up to a quarter in macro F1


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
    if known := [f"{name} {_shown(s)}" for name, s in constants.items() if s is not None]:
        say("A constant answer", ", ".join(known))
    for name, score in own.items():
        say(name, _shown(score))
    warn_if_no_better(trainer, scores)


def _print_breakdowns(trainer: Trainer, stage: str) -> None:
    for table in breakdowns(run_folder(trainer), stage) if speaks(trainer) else ():
        print(table, end="\n\n")


def warn_if_no_better(trainer: Trainer, scores: Mapping[str, Any]) -> None:
    """Warn if the main score is what an answer that ignores the input would get, or nearly."""
    for stage in (keys.VAL, keys.TEST) if speaks(trainer) else ():
        main = next((key for name in _MAIN_SCORES if (key := f"{stage}/{name}") in scores), None)
        constant = _constant_score(main, scores) if main else None
        if main is None or constant is None or (gain := _gain(main, scores)) >= _SLIGHT_GAIN:
            continue
        if main.endswith(keys.ACCURACY) and _gain(f"{stage}/{keys.MACRO_F1}", scores) > _BY_CHANCE:
            continue  # it gives up some accuracy to find a rare class
        warnings.warn(
            f"The model is {'hardly' if gain > 0 else 'no'} better than a constant answer: {main} "
            f"is {_shown(float(scores[main]))}, and a constant gets {_shown(constant)}. Check the "
            "columns that were read, and that the inputs say something about the targets.",
            stacklevel=1,
        )


def _constant_score(key: str, scores: Mapping[str, Any]) -> float | None:
    stage, _, name = key.partition("/")
    found = scores.get(f"{stage}/{keys.CONSTANT_PREFIX}{name}")
    return _ALWAYS.get(name.partition("/")[0]) if found is None else float(found)


def _gain(key: str, scores: Mapping[str, Any]) -> float:
    """Return how much of the way from a constant answer's score to a perfect one is covered."""
    constant, perfect = _constant_score(key, scores) or 0.0, float(not key.endswith(keys.MAE))
    return (float(scores[key]) - constant) / (perfect - constant) if perfect != constant else 1.0


def _shown(score: float) -> str:
    return f"{score:.4f}" if score == 0 or abs(score) >= 0.001 else f"{score:.4g}"
