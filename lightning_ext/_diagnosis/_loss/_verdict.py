"""From the experiments to a finding: what the evidence supports, in words."""

import logging
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_ext._core import Snapshot
from lightning_ext._diagnosis._findings import Finding, Kind
from lightning_ext._diagnosis._loss._course import Course
from lightning_ext._diagnosis._loss._probes import STEPS_TO_FIT, Probes
from lightning_ext._diagnosis._loss._wording import Sign, worded
from lightning_ext._diagnosis._tracing._reruns import MicroBatch
from lightning_ext._diagnosis._tracing._sites import Site, place
from lightning_ext._lightning import rehearse

logger = logging.getLogger(__name__)

_USUAL_RATE = 3e-3  # Adam's, at which most small models fit a batch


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
    if not case.heads or not case.batches or not course.is_positive:
        # A loss of another kind may well rise a little, as its parts are reweighted.
        explodes = course.rises and course.level > 10 * abs(course.start)
        return Verdict(worded("rising_loss", rise, None, "unknown") if explodes else None)
    try:
        with rehearse(trainer) as rehearsal:
            probes = Probes(rehearsal, trainer, case.batches, case.heads)
            for batches in (case.batches[:1], case.batches):  # most runs are cleared by the first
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
    except Exception:
        logger.debug("Could not run the experiments.", exc_info=True)
        return Verdict()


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
    optimizer, weights, rate = trainer.optimizers[0], case.first_weights, case.rate
    try:
        own = probes.fit(weights, rate, optimizer)
    except Exception:  # an optimizer that cannot be created again
        return None, "unknown", None
    batch = f"one batch in {STEPS_TO_FIT} steps"
    if own.fits and not is_unstable:
        fix = "noise" if own.carries_over else "labels"
        gain = "and other batches improve too" if own.carries_over else "but no other one improves"
        evidence = f"from its initial weights the model fits {batch} at this learning rate"
        return f"{evidence}, {gain}", fix, None
    if probes.fit(weights, rate / 30, optimizer).fits:
        why = "the run is unstable" if own.fits else "it does not"
        return (
            f"the model fits {batch} at a learning rate of {rate / 30:.2g}, "
            f"and at {rate:.2g} {why}",
            "high_rate",
            None,
        )
    usual = probes.fit(weights, _USUAL_RATE, None)
    if not usual.fits and not own.fits:
        return (
            f"the model cannot even fit {batch}, at this learning rate, a lower one, or with Adam",
            "architecture",
            None,
        )
    evidence = f"the model fits {batch} with Adam at {_USUAL_RATE}"
    is_like_usual = (
        _USUAL_RATE / 10 <= rate <= 3 * _USUAL_RATE and "Adam" in type(optimizer).__name__
    )
    if is_like_usual and (is_unstable or usual.carries_over):
        return (
            f"{evidence}, but not with this optimizer at a similar learning rate",
            "settings",
            None,
        )
    if is_unstable:
        return f"{evidence}, and this run, at {rate:.2g}, is unstable", "high_rate", None
    if usual.carries_over:
        return f"{evidence}, but not with this optimizer at {rate:.2g}", "low_rate", None
    return f"{evidence}, but no other one improves, and not at {rate:.2g}", "labels_or_rate", None
