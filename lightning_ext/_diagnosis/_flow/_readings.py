"""What one checked step showed, as plain values that ranks can exchange."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lightning_ext._diagnosis._findings import Finding
from lightning_ext._diagnosis._tracing._causes import Cause


@dataclass(frozen=True)
class Group:
    """An optimizer's parameter group on this step.

    Attributes:
        key: The numbers of the optimizer and of the group.
        lr: ``None`` if the optimizer has no learning rate.
        planned_lr: What it was given before any schedule changed it.
        stepped: Whether the optimizer's ``step`` was called.
    """

    key: tuple[int, int]
    lr: float | None
    planned_lr: float | None
    stepped: bool


@dataclass(frozen=True)
class Reading:
    """One trainable parameter on this step.

    Attributes:
        peak: The gradient's largest magnitude, or ``None`` if there is no gradient.
        norm: The 2-norm of the gradient's ``size`` elements.
        fingerprint: A hash of the weights after the step.
        group: ``None`` if no optimizer holds it.
        hidden_in: The plain container that keeps it out of the model, if one does.
        library: The library whose ready-made network it is part of, if any.
        stray: An optimizer holds it, but it is nowhere in the model.
        cause: Why the gradient is missing or zero, if the step was traced.
        member_of: The modules around it that stand in a list with others of their class.
        is_new: The step itself has put it into the model.
        is_cleared: Its gradient was taken away after backward, and its neighbours' were not.
        may_be_idle: Its gradient is zero on some kinds of data.
    """

    shape: tuple[int, ...]
    dtype: str
    size: int
    peak: float | None
    norm: float
    fingerprint: float
    group: Group | None
    hidden_in: str | None = None
    library: str | None = None
    stray: bool = False
    cause: Cause | None = None
    member_of: tuple[str, ...] = ()
    is_new: bool = False
    is_cleared: bool = False
    may_be_idle: bool = False

    @property
    def is_finite(self) -> bool:
        return self.peak is None or math.isfinite(self.peak)


@dataclass(frozen=True)
class StepReport:
    """One checked step.

    Attributes:
        loss: The largest magnitude of what was given to backward, if that was seen.
        scale: The ``GradScaler``'s factor, if there is one.
        non_finite: Where NaN or inf arose, if it did and the step was traced.
        urgent: Findings that the rank has already shown, since DDP is about to end the run.
        routed: The lists of modules that ran after a choice which the model made.
    """

    step: int
    epoch: int
    readings: dict[str, Reading]
    loss: float | None = None
    scale: float | None = None
    traced: bool = False
    non_finite: Cause | None = None
    urgent: list[Finding] = field(default_factory=list)
    routed: frozenset[str] = frozenset()

    @property
    def is_empty(self) -> bool:
        """Say whether the step shows nothing: it was skipped, or its whole batch was masked."""
        if any(reading.peak for reading in self.readings.values()):
            return False
        return not self.loss or math.isnan(self.loss)


def largest(values: Sequence[float | None]) -> float | None:
    """Return the maximum, in which NaN wins and ``None`` does not count."""
    present = [value for value in values if value is not None]
    return max(present, key=lambda value: (math.isnan(value), value), default=None)


def merge(reports: Sequence[StepReport]) -> StepReport:
    """Combine the ranks' reports. It does not matter whether they hold copies or shards."""
    readings = {}
    for name in dict.fromkeys(name for report in reports for name in report.readings):
        each = [report.readings[name] for report in reports if name in report.readings]
        readings[name] = replace(
            each[0],
            size=sum(reading.size for reading in each),
            peak=largest([reading.peak for reading in each]),
            norm=math.hypot(*(reading.norm for reading in each)),
            fingerprint=sum(reading.fingerprint for reading in each),
        )
    return replace(
        reports[0],
        readings=readings,
        loss=largest([report.loss for report in reports]),
        non_finite=next((report.non_finite for report in reports if report.non_finite), None),
        urgent=next((report.urgent for report in reports if report.urgent), []),
    )
