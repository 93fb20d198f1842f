"""What ``StepGuard`` hands to its user, and its words."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lightning_ext._diagnosis._steps._inquiry import Clues, Fault
from lightning_ext._diagnosis._tracing._sites import Site, place, quoted_line

_MOST_ROWS_SHOWN = 10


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


class StepGuardError(RuntimeError):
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
            "So the cause is not one batch, but the model's code, the weights or the learning "
            "rate. Check the line in the evidence. If training diverged, resume from an earlier "
            "checkpoint with a lower learning rate, a warm-up or gradient clipping."
        )
    return f"It has skipped {count} steps in a row, and stops the fit. {cause}"
