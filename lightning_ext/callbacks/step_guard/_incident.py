"""Find a bad step's micro-batch, rows and line by running it again, and word the incident."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._compat.hooks import takes_iterator
from lightning_ext._utils.batches import count_rows, fields_of, may_hold_indices, take_rows
from lightning_ext._utils.devices import read_numbers
from lightning_ext.callbacks._tracing._causes import Cause, Diagnosis
from lightning_ext.callbacks._tracing._graph import Source, peak
from lightning_ext.callbacks._tracing._inventory import Site, place, quoted_line
from lightning_ext.callbacks._tracing._rerun import (
    DRAWS_OWN_BATCHES,
    MicroBatch,
    Outcome,
    Rerun,
    rerunning,
    traced_run,
)
from lightning_ext.callbacks._tracing._sandbox import RerunError
from lightning_ext.callbacks._watcher import RequestedError

_MOST_ROWS_SHOWN = 10

_MOST_RUNS = 64

Severity = Callable[[Any], float]
"""Runs the step on a batch. It is above 0 if the fault shows."""


@dataclass(frozen=True)
class Incident:
    """One optimizer step with NaN, inf or a spike, in `StepGuard`'s ``incidents``.

    Attributes:
        step: Its step on the loggers' x-axis.
        kind: ``"non_finite"`` or ``"spike"``.
        skipped: Whether the update was skipped.
        message: All of this, for a person to read.
        rank: The process whose batch caused it.
        batch_idx: The micro-batch's index in its epoch.
        rows: Positions in that batch. Empty if unknown, or if no small set of rows causes it.
        file: The file of the user's line on which NaN or inf first arises or is used.
        line: That line's number.
        operation: The operation on that line.
        path: The saved batch, which `StepGuard.replay` takes. A URL if the run's folder is remote.

    Example:
        >>> incident = Incident(5, "non_finite", True, "The loss is nan.", batch_idx=5, rows=[3])
        >>> [incident.batch_idx * 8 + row for row in incident.rows]  # unshuffled batches of 8
        [43]
    """

    step: int
    kind: Literal["non_finite", "spike"]
    skipped: bool
    message: str
    rank: int = 0
    batch_idx: int | None = None
    rows: list[int] = field(default_factory=list)
    file: str | None = None
    line: int | None = None
    operation: str | None = None
    path: Path | str | None = None

    def __str__(self) -> str:
        return self.message


class StepGuardWarning(UserWarning):
    """The warning for an incident of `StepGuard`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", StepGuardWarning)  # it still goes to the loggers
    """


class StepGuardError(RequestedError):
    """Raised on every rank for the action ``"raise"``, and instead of saving non-finite weights.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_ext import StepGuard
        >>> def fit(model, loader):
        ...     try:
        ...         Trainer(callbacks=[StepGuard("raise")]).fit(model, loader)
        ...     except StepGuardError as error:
        ...         print(error)
    """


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
        bad_rows: The rows in which they do, if no rerun has named any.
        setting: The optimizer's setting that has made the weights NaN, in words.
        unknown: Why the step tells no more, if so.
    """

    rank: int
    weight: float = 0.0
    index: int | None = None
    rows: list[int] = field(default_factory=list)
    cause: Cause | None = None
    fields: list[str] = field(default_factory=list)
    bad_rows: list[int] = field(default_factory=list)
    setting: str | None = None
    unknown: str | None = None


def describe_incident(
    step: int, fault: Fault, found: Clues, *, skipped: bool, ranks: int, source: str | None
) -> Incident:
    """Word an incident. ``source`` says where its rows are in their file."""
    what = {"loss": "loss", "norm": "gradient norm", "buffers": "norm of the buffers"}[
        fault.measure
    ]
    headline = f"The {what} is {fault.value:.4g} at step {step}"
    if fault.typical is not None:
        headline += f", a spike from about {fault.typical:.4g}"
    lines = [f"{headline}. The update was {'skipped' if skipped else 'applied'}."]
    if found.index is not None:
        where = [f"batch_idx {found.index}"] + ([f"rank {found.rank}"] if ranks > 1 else [])
        if found.rows:
            where.append(_listed(found.rows))
        lines.append(f"  Batch: {', '.join(where)}{f' ({source})' if source else ''}")
    site = found.cause.site if found.cause else None
    lines += [f"  Evidence: {_evidence(fault, found)}.", *quoted_line(site)]
    lines += [f"  Cause: {found.setting}"] if found.setting else []
    site = site or Site("", "")
    return Incident(
        step,
        "non_finite" if fault.typical is None else "spike",
        skipped,
        "\n".join(lines),
        found.rank,
        found.index,
        found.rows,
        *((None, None) if site.is_ours else (site.file, site.line)),
        site.operation or None,
    )


def _listed(rows: list[int]) -> str:
    shown = ", ".join(map(str, rows[:_MOST_ROWS_SHOWN]))
    more = ", ..." if len(rows) > _MOST_ROWS_SHOWN else ""
    return f"row{'s' if len(rows) > 1 else ''} {shown}{more}"


def _evidence(fault: Fault, found: Clues) -> str:
    cause = found.cause
    if cause is not None and cause.site is not None:
        operation = f"`{cause.site.operation}` {place(cause.site)}"
        if cause.source is None:
            evidence = f"it first appears in the {cause.how} pass of {operation}"
        else:
            evidence = f"{cause.source} already holds NaN or inf at {operation}"
        is_weight = cause.came_from("parameter")
        return evidence + (
            ". No small set of rows causes it" if not found.rows and not is_weight else ""
        )
    if found.unknown is not None:
        fields = ", ".join(f"`{name}`" for name in found.fields)
        fields += f", at {_listed(found.bad_rows)}" if found.bad_rows else ""
        holds = (
            f"NaN or inf is in {fields}. No more is known, because"
            if fields
            else "no line, because"
        )
        return f"{holds} {found.unknown}"
    if found.rows:
        return "without those rows the batch is ordinary"
    return "no small set of rows causes it"


def shared_cause(fault: Fault, found: Clues, *, skipped: bool) -> str:
    """Return what the report groups incidents by: all but their step, rows and size."""
    site = found.cause.site if found.cause else None
    place = site and (site.operation, site.module, site.file, site.line)
    kind = fault.measure, fault.typical is None, skipped, bool(found.rows)
    return repr((*kind, place, found.fields))


def investigate(
    fault: Fault,
    window: list[MicroBatch],
    trainer: Trainer,
    why_not: str | None,
    rewind: Callable[[], None] | None,
) -> Clues:
    """Learn what can be learned on this rank. ``why_not`` says why no step may be run again."""
    known = _from_records(fault, window, trainer.global_rank)
    kept = [micro for micro in window if micro.batch is not None]
    if takes_iterator(trainer):  # the hooks are given the batch before
        why_not, known = DRAWS_OWN_BATCHES, replace(known, index=None)
    if why_not or not kept:
        return replace(known, unknown=why_not or "its batch could not be kept")
    try:
        with rerunning(trainer, rewind) as rerun:
            return _from_reruns(fault, kept, rerun, trainer, known)
    except RerunError as error:
        return replace(known, unknown=str(error))


def overflows_only(window: list[MicroBatch], trainer: Trainer) -> bool:
    """Say whether the gradients are finite under a small loss scale, or that cannot be tried."""
    try:
        with rerunning(trainer) as rerun:
            kept = (micro for micro in window if micro.batch is not None)
            runs = (rerun.run(m.batch, m.index, m.random, scale=2**-8) for m in kept)
            return all(math.isfinite(outcome.norm) for outcome in runs)
    except RerunError:
        return True


def vanished_eps(optimizers: Sequence[Optimizer]) -> str | None:
    """Word the cause, if weights are NaN or inf in a precision that rounds their eps to zero."""
    for optimizer in optimizers:
        for group in (g for g in optimizer.param_groups if isinstance(g.get("eps"), float)):
            types = {p.dtype for p in group["params"]}
            lost = {t for t in types if not torch.tensor(group["eps"], dtype=t, device="cpu")}
            for p in (p for p in group["params"] if p.dtype in lost):
                if not peak(p).isfinite():
                    return (
                        f"{type(optimizer).__name__}'s eps of {group['eps']:g} is 0 in "
                        f"{str(p.dtype).removeprefix('torch.')}, so its update divides by zero. "
                        "Set eps=1e-4, or keep the weights in float32, as mixed precision does."
                    )
    return None


def _from_records(fault: Fault, window: list[MicroBatch], rank: int) -> Clues:
    losses = [sum(read_numbers(micro.losses)) for micro in window]
    if fault.measure != "loss" or not window:
        return Clues(rank, index=window[0].index if len(window) == 1 else None)
    weights = [loss if fault.typical is not None else not math.isfinite(loss) for loss in losses]
    worst = window[weights.index(max(weights))]
    if fault.typical is not None or not max(weights):
        return Clues(rank, max(weights), worst.index)
    bad = {
        name: rows for name, value in fields_of(worst.batch).items() if (rows := _bad_rows(value))
    }
    return Clues(
        rank, 1.0, worst.index, fields=list(bad), bad_rows=sorted(set().union(*bad.values()))
    )


def _from_reruns(
    fault: Fault, window: list[MicroBatch], rerun: Rerun, trainer: Trainer, known: Clues
) -> Clues:
    def severity(batch: Any, micro: MicroBatch) -> float:
        return fault.severity(rerun.run(batch, micro.index, micro.random))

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

    trace = traced_run(micro, rerun, trainer)[1]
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


def guilty_rows(batch: Any, severity: Severity, suspects: Sequence[int] = ()) -> list[int]:
    """Return rows that each show the fault, and without which the batch does not. Or else none.

    ``suspects`` are tried as a whole, if too many rows are guilty to find them one by one.
    """
    count = count_rows(batch)
    if count is None or count == 1:
        return [0] if count else []

    def alone(rows: list[int]) -> float:
        return severity(take_rows(batch, rows))

    def in_place(rows: list[int]) -> float:
        """Repeat them to fill the batch, which keeps its shape and their dropout masks."""
        kept = set(rows)
        return alone([i if i in kept else rows[i % len(rows)] for i in range(count)])

    # An index that is out of range is no exception on CUDA, but the end of the process.
    tests = [in_place] if may_hold_indices(batch) else [alone, in_place]
    for test in tests:
        with suppress(Exception):  # a step may well refuse a batch of another size or order
            if found := _search(count, test):
                return found
    with suppress(Exception):
        others = sorted(set(range(count)) - set(suspects))
        if suspects and max(suspects) < count and others and tests[0](others) <= 0:
            return list(suspects)
    return []


def _search(count: int, test: Callable[[list[int]], float]) -> list[int]:
    waiting, innocent, found, runs = [list(range(count))], list[int](), dict[int, float](), 0
    while waiting:
        rows = waiting.pop()
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            if (runs := runs + 1) > _MOST_RUNS:
                return []
            # Batch norm and the like need a second row.
            severity = test(sorted(half + innocent[: len(half) == 1]))
            if severity <= 0:
                innocent += half
            elif len(half) > 1:
                waiting.append(half)
            else:
                found[half[0]] = severity
    guilty = sorted(row for row, severity in found.items() if severity >= max(found.values()) / 10)
    others = sorted(set(range(count)) - set(guilty))
    return guilty if guilty and others and test(others) <= 0 else []
