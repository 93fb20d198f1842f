"""Name the cause that the experiments point to, or say that none does."""

import copy
import inspect
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.batches import count_rows
from lightning_ext._utils.state import Snapshot
from lightning_ext.callbacks._check import Finding, Kind
from lightning_ext.callbacks._tracing._inventory import Site, place
from lightning_ext.callbacks._tracing._rerun import MicroBatch, rerunning
from lightning_ext.callbacks._tracing._sandbox import RerunError
from lightning_ext.callbacks.loss_check._course import Course
from lightning_ext.callbacks.loss_check._experiments import STEPS_TO_FIT, Fit, Probes
from lightning_ext.callbacks.loss_check._messages import Sign, worded

_USUAL_RATE = 3e-3  # Adam's, at which most small models fit a batch
_FEWEST_ROWS_TO_JUDGE_LABELS = 4


@dataclass(frozen=True)
class Case:
    """What is known before the experiments.

    Attributes:
        heads: Where the last layers run, if the loss sets their output against targets.
        doubts: Signs that were not certain by themselves.
        first_weights: ``None`` if they were too large to keep.
        rate: The highest learning rate so far.
    """

    course: Course
    batches: list[MicroBatch]
    heads: set[Site]
    doubts: list[Sign]
    first_weights: Snapshot | None
    rate: float | None


@dataclass(frozen=True)
class Verdict:
    """A finding, if the model is no better than a constant answer, whose score ``chance`` is."""

    finding: Finding | None = None
    chance: float | None = None


def examine(case: Case, trainer: Trainer) -> Verdict:
    """Run the experiments on a loss that fails to fall."""
    course = case.course
    where = f"{course.level:.4g} after {course.steps} steps"
    rise = f"The loss keeps rising: from {course.start:.4g} to {where}"
    if course.has_no_floor:
        headline = (
            f"The loss is negative, and falls without bound: from {course.start:.4g} to {where}"
        )
        return Verdict(worded("unbounded_loss", headline, None, "sign"))
    # A loss of another kind may well rise a little, as its parts are reweighted.
    explodes = course.rises and course.level > 10 * abs(course.start)
    if not case.heads or not case.batches or not course.is_positive:
        return Verdict(worded("rising_loss", rise, None, "unknown") if explodes else None)
    try:
        with rerunning(trainer) as rerun:
            probes = Probes(rerun, trainer, case.batches, case.heads)
            for batches in (case.batches[:1], case.batches):  # most runs are cleared by the first
                if batches is case.batches:
                    probes.pool_averages()
                own, chance = probes.score(batches), probes.constant_score(batches)
                if not own > (0.95 if batches is case.batches else 0.5) * chance:
                    return Verdict(chance=chance)
            headline = rise if course.rises else f"The loss stays at {where}"
            headline += f". On {len(batches)} batches it is {own:.4g}, "
            headline += f"and a constant answer scores {chance:.4g}"
            is_unstable = course.rises or course.has_blown_up or own > 1.2 * chance
            kind: Kind = "rising_loss" if course.rises else "stalled_loss"
            return Verdict(
                worded(kind, headline, *_cause(case, probes, trainer, is_unstable)), chance
            )
    except RerunError as error:
        evidence = f"there were no experiments, because {error}"
        return Verdict(worded("rising_loss", rise, evidence, "unknown") if explodes else None)


def _cause(
    case: Case, probes: Probes, trainer: Trainer, is_unstable: bool
) -> tuple[str | None, str, Site | None]:
    """Return the evidence, the key of the advice, and the line."""
    if case.doubts:
        return case.doubts[0].evidence, case.doubts[0].fix, case.doubts[0].site
    if site := probes.first_mixing():
        return (
            f"a batch's rows affect each other, first at `{site.operation}` {place(site)}",
            "mixing",
            site,
        )
    if case.first_weights is None or not case.rate:
        return None, "unknown", None
    try:
        return *_training_cause(case, probes, trainer, is_unstable), None
    except RerunError:
        raise
    except Exception:  # an optimizer that cannot be created again
        return None, "unknown", None


def _training_cause(
    case: Case, probes: Probes, trainer: Trainer, is_unstable: bool
) -> tuple[str | None, str]:
    """Fit one batch as the run would, and then with one thing changed at a time."""
    assert case.first_weights is not None
    assert case.rate
    optimizer, rate, fit = trainer.optimizers[0], case.rate, partial(probes.fit, case.first_weights)
    batch = f"one batch in {STEPS_TO_FIT} steps"
    own, now = fit(_afresh(optimizer, rate)), _rate_of(optimizer)

    def frees(other: Fit) -> bool:
        return other.gain > 0.2 and not own.gain > other.gain / 4

    if own.fits and now < rate / 100 and not fit(_afresh(optimizer, now)).gain > own.gain / 4:
        lowered = f"but the schedule has lowered that to {now:.2g}, at which it does not"
        return f"the model fits {batch} at a learning rate of {rate:.2g}, {lowered}", "schedule"
    if own.fits and not is_unstable:
        if (count_rows(case.batches[0].batch) or math.inf) < _FEWEST_ROWS_TO_JUDGE_LABELS:
            return None, "unknown"
        gain = "and other batches improve too" if own.carries_over else "but no other one improves"
        evidence = f"from its initial weights the model fits {batch} at this learning rate"
        return f"{evidence}, {gain}", "noise" if own.carries_over else "labels"
    if not own.gain > 0.25:
        learns = f"the model learns {batch}"
        clips = overrides(trainer.lightning_module, LightningModule, "configure_gradient_clipping")
        limit = trainer.gradient_clip_val
        if (clips or limit) and frees(fit(_afresh(optimizer, rate), clips=False)):
            clipping = f"gradient_clip_val={limit:g}" if limit else "its own clipping"
            return (
                f"{learns} without gradient clipping, and hardly at all with {clipping}",
                "clipping",
            )
        for name, (given, default) in _changed_settings(optimizer).items():
            if frees(fit(_afresh(optimizer, rate, **{name: default}))):
                return f"{learns} with {name}={default}, and not with {name}={given}", "setting"
    if fit(_afresh(optimizer, rate / 30)).fits:
        why = "the run is unstable" if own.fits else "it does not"
        lower = f"at a learning rate of {rate / 30:.2g}"
        return f"the model fits {batch} {lower}, and at {rate:.2g} {why}", "high_rate"
    learning = [p for p in trainer.lightning_module.parameters() if p.requires_grad]
    usual = fit(torch.optim.Adam(learning, _USUAL_RATE), clips=False)
    if not usual.fits and not own.fits:
        tried = "at this learning rate, a lower one, or with Adam"
        return f"the model cannot even fit {batch}, {tried}", "architecture"
    evidence = f"the model fits {batch} with Adam at {_USUAL_RATE}"
    is_adam = "Adam" in type(optimizer).__name__
    if is_adam and _USUAL_RATE / 10 <= rate <= 3 * _USUAL_RATE:
        return evidence, "unknown"
    if is_unstable:
        return f"{evidence}, and this run, at {rate:.2g}, is unstable", "high_rate"
    is_slow = usual.carries_over or abs(own.gain) < 0.05 or rate < _USUAL_RATE / 1000
    return (
        f"{evidence}, but not with this optimizer at {rate:.2g}",
        "low_rate" if is_slow else "unknown",
    )


def _changed_settings(optimizer: Optimizer) -> dict[str, tuple[object, object]]:
    """Return the value and the default of each setting that bears on the update's size."""
    arguments = inspect.signature(type(optimizer)).parameters
    return {
        name: (group[name], argument.default)
        for group in optimizer.param_groups
        for name, argument in arguments.items()
        if name in group and name != "lr" and isinstance(argument.default, int | float | tuple)
        if group[name] != argument.default
    }


def _rate_of(optimizer: Optimizer) -> float:
    return max(float(group["lr"]) for group in optimizer.param_groups)


def _afresh(optimizer: Optimizer, rate: float, **settings: object) -> Optimizer:
    """Return one with no state, whose highest rate is ``rate``, and with some other settings."""
    made, highest = copy.copy(optimizer), _rate_of(optimizer)
    made.state = defaultdict(dict)
    made.param_groups = [
        group | {"lr": rate * (float(group["lr"]) / highest if highest else 1)} | settings
        for group in optimizer.param_groups
    ]
    return made
