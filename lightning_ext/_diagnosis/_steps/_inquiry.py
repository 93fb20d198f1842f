"""Run a bad step's window again, to learn its micro-batch, its rows and its line."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import fields_of, read_numbers
from lightning_ext._diagnosis._steps._rows import guilty_rows
from lightning_ext._diagnosis._tracing._causes import Cause, Diagnosis
from lightning_ext._diagnosis._tracing._graph import Source
from lightning_ext._diagnosis._tracing._reruns import MicroBatch, traced_run
from lightning_ext._lightning import Outcome, Rehearsal, rehearse

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    """What is wrong with a step, as all ranks see it. ``typical`` is set for a spike."""

    measure: Literal["loss", "norm", "buffers"]
    value: float
    typical: float | None = None

    def severity(self, outcome: Outcome) -> float:
        """Return how much of this fault shows in a run: nothing, unless it is above 0."""
        if self.typical is None:
            return float(not outcome.is_finite)
        value: float = getattr(outcome, self.measure)
        return value - self.typical if math.isfinite(value) else 0.0


@dataclass(frozen=True)
class Clues:
    """What one rank has learned.

    Attributes:
        weight: The rank with the most is the one to blame.
        fields: The batch's fields that hold NaN or inf, if the fault may have come from them.
        unknown: Why the step tells no more, if so.
    """

    rank: int
    weight: float = 0.0
    index: int | None = None
    rows: list[int] = field(default_factory=list)
    cause: Cause | None = None
    fields: list[str] = field(default_factory=list)
    unknown: str | None = None


def inquire(fault: Fault, window: list[MicroBatch], trainer: Trainer, why_not: str | None) -> Clues:
    """Learn what can be learned on this rank. ``why_not`` says why no step may be run again."""
    known = _from_records(fault, window, trainer.global_rank)
    kept = [micro for micro in window if micro.batch is not None]
    if why_not or not kept:
        return replace(known, unknown=why_not or "its batch could not be kept")
    try:
        with rehearse(trainer) as rehearsal:
            return _from_reruns(fault, kept, rehearsal, trainer, known)
    except Exception as error:
        logger.debug("Could not run the step again.", exc_info=True)
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        return replace(known, unknown=f"running it again failed ({summary})")


def overflows_only(window: list[MicroBatch], trainer: Trainer) -> bool:
    """Say whether the gradients are finite under a small loss scale, or that cannot be tried."""
    try:
        with rehearse(trainer) as rehearsal:
            kept = (micro for micro in window if micro.batch is not None)
            runs = (rehearsal.run(m.batch, m.index, m.random, scale=2**-8) for m in kept)
            return all(math.isfinite(outcome.norm) for outcome in runs)
    except Exception:
        return True


def _from_records(fault: Fault, window: list[MicroBatch], rank: int) -> Clues:
    losses = [sum(read_numbers(micro.losses)) for micro in window]
    if fault.measure != "loss" or not window:
        return Clues(rank, index=window[0].index if len(window) == 1 else None)
    weights = [loss if fault.typical is not None else not math.isfinite(loss) for loss in losses]
    worst = window[weights.index(max(weights))]
    if fault.typical is not None or not max(weights):
        return Clues(rank, max(weights), worst.index)
    fields = [name for name, value in fields_of(worst.batch).items() if _bad_rows(value)]
    return Clues(rank, 1.0, worst.index, fields=fields)


def _from_reruns(
    fault: Fault, window: list[MicroBatch], rehearsal: Rehearsal, trainer: Trainer, known: Clues
) -> Clues:
    def severity(batch: Any, micro: MicroBatch) -> float:
        return fault.severity(rehearsal.run(batch, micro.index, micro.random))

    if fault.measure == "loss":  # which each micro-batch has shown already
        window = [micro for micro in window if micro.index == known.index and known.weight]
    severities = [severity(micro.batch, micro) for micro in window]
    if not window or (most := max(severities)) <= 0:
        return replace(known, unknown="it did not recur when the step was run again")
    micro = window[severities.index(most)]
    found = Clues(trainer.global_rank, known.weight + most, micro.index)
    if fault.typical is not None:
        return replace(
            found, rows=guilty_rows(micro.batch, lambda b: severity(b, micro) - most / 2)
        )

    trace = traced_run(micro, rehearsal, trainer)[1]
    cause = None if trace.failed else Diagnosis(trace.tracker).non_finite()
    if cause is not None and cause.came_from("parameter"):
        return replace(found, cause=cause)
    fields = fields_of(micro.batch)
    blamed = [name for name in fields if cause and cause.source == Source("field", name)]
    suspects = [row for name in blamed for row in _bad_rows(fields[name])]
    rows = guilty_rows(micro.batch, lambda b: severity(b, micro), suspects)
    unknown = None if cause else "a trace of the loss and its gradients does not show it"
    return replace(found, rows=rows, cause=cause, fields=blamed, unknown=unknown)


def _bad_rows(value: Any) -> list[int]:
    if not isinstance(value, Tensor) or not value.ndim or value.layout != torch.strided:
        return []
    return sorted(set(value.isfinite().logical_not().nonzero()[:, 0].tolist()))
