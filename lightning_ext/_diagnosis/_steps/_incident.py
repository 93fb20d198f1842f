"""What ``StepGuard`` hands to its user, and its words."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lightning_ext._diagnosis._steps._inquiry import Clues, Fault
from lightning_ext._diagnosis._tracing._sites import Site, place, quoted_line

_MOST_ROWS_SHOWN = 10


@dataclass(frozen=True)
class Incident:
    """One bad optimizer step.

    Attributes:
        step: Its place on the loggers' x-axis.
        kind: What was wrong.
        skipped: Whether the update was left out.
        message: All of this, for a person to read.
        rank: The process whose batch is to blame.
        batch_idx: The micro-batch's index in its epoch.
        rows: Positions in that batch. Empty if they are not known, or if no few rows are to blame.
        file: The file of the user's line on which NaN or inf first arises or is used.
        line: That line's number.
        operation: The operation on that line.
        path: The saved batch, which `StepGuard.replay` takes. A URL if the run's folder is remote.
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
    """The category of an incident's warning."""


class StepGuardError(RuntimeError):
    """Raised on every rank for an action of ``"raise"``, and in place of saving broken weights."""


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
        where = [f"batch_idx {found.index}"] + [f"rank {found.rank}"] * (ranks > 1)
        if found.rows:
            shown = ", ".join(map(str, found.rows[:_MOST_ROWS_SHOWN]))
            more = ", ..." * (len(found.rows) > _MOST_ROWS_SHOWN)
            where.append(f"row{'s' * (len(found.rows) > 1)} {shown}{more}")
        lines.append(f"  Batch: {', '.join(where)}{f' ({source})' if source else ''}")
    site = found.cause.site if found.cause else None
    lines += [f"  Evidence: {_evidence(fault, found)}.", *quoted_line(site)]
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


def _evidence(fault: Fault, found: Clues) -> str:
    cause = found.cause
    if cause is not None and cause.site is not None:
        operation = f"`{cause.site.operation}` {place(cause.site)}"
        if cause.source is None:
            evidence = f"it first appears in the {cause.how} pass of {operation}"
        else:
            evidence = f"{cause.source} already holds NaN or inf at {operation}"
        is_weight = cause.came_from("parameter")
        return evidence + ". No small set of rows causes it" * (not found.rows and not is_weight)
    if found.unknown is not None:
        fields = ", ".join(f"`{name}`" for name in found.fields)
        holds = (
            f"NaN or inf is in {fields}. No more is known, because"
            if fields
            else "no line, because"
        )
        return f"{holds} {found.unknown}"
    if found.rows:
        return "without those rows the batch is ordinary"
    return "no small set of rows causes it"


def too_many_skips(count: int, from_batches: bool) -> str:
    """Say why the fit stops."""
    if from_batches:
        cause = "NaN or inf came with each of those batches, so fix the data."
    else:
        cause = (
            "So the weights or the learning rate are the cause, and not one batch. Resume from an "
            "earlier checkpoint with a lower learning rate, a warm-up or gradient clipping."
        )
    return f"It has skipped {count} steps in a row, and stops the fit. {cause}"
