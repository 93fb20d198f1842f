"""Turn the reports of checked steps into findings. Every rank runs it on the same reports."""

import math
from collections.abc import Callable, Iterable

from lightning_ext.callbacks._check import Finding
from lightning_ext.callbacks._tracing._causes import Cause
from lightning_ext.callbacks._tracing._inventory import owners
from lightning_ext.callbacks.gradient_flow import _messages
from lightning_ext.callbacks.gradient_flow._observer import StepReport, largest
from lightning_ext.callbacks.gradient_flow._rules import (
    FEW_STEPS,
    Evidence,
    Experts,
    History,
    Rules,
    Suspicion,
)


class Judge:
    """Keeps asking for the next step until each suspicion is either cleared or reported.

    Args:
        watches: Says whether a parameter's name is one to report on.
        patience: How many steps a fault with a harmless explanation must last.
        manual: Whether the module does its own optimization.
        untraceable: Why no step can be traced, if so.

    Attributes:
        averages: The modules that may well be unused, as they keep an average of other weights.
    """

    def __init__(
        self, watches: Callable[[str], bool], patience: int, manual: bool, untraceable: str | None
    ) -> None:
        self.wants_step = False
        self.wants_trace = False
        self.averages: set[str] = set()
        self.experts = Experts()
        self._watches = watches
        self._patience = patience
        self._manual = manual
        self._untraceable = untraceable
        self._history: dict[str, History] = {}
        self._evidence: dict[str, Evidence] = {}
        self._suspicions: dict[str, Suspicion] = {}
        self._steps = 0
        self._reported: set[tuple[str, str]] = set()
        self._idle: set[str] = set()
        self._recovered: set[tuple[str, str]] = set()  # of those that were reported
        self._non_finite: list[StepReport] = []
        self._last_finite_step: int | None = None
        self._reported_non_finite = False

    def start_afresh(self) -> None:
        """Forget open suspicions and who was found idle on purpose: the model has changed."""
        self._reset_evidence()
        self._idle.clear()

    def assess(self, report: StepReport) -> list[Finding]:
        """Take in one step, and return the findings that it confirms."""
        self._steps += 1
        self.wants_step, self.wants_trace = True, False
        if report.urgent:
            findings = self.new(report.urgent)
            self._reset_evidence()
        elif any(not r.is_finite and self._watches(name) for name, r in report.readings.items()):
            findings = self._assess_non_finite(report)
        else:
            findings = self._non_finite_finding() if report.scale is None else []
            self._non_finite.clear()
            self._last_finite_step = report.step
            # A step without backward was skipped on purpose, unless all of them are.
            never_ran = report.loss is None and not any(
                history.has_learned for history in self._history.values()
            )
            if never_ran or not report.is_empty:
                findings += self._assess_finite(report)
        if self._steps > 10 * self._patience:  # such as a long run of empty batches
            self._reset_evidence()
        return findings

    def conclude(self, last: StepReport | None = None) -> list[Finding]:
        """Report what is well enough founded, now that no more steps will come.

        ``last`` holds the gradients that the last step left, which show a NaN since the last check.
        """
        if last is not None and not all(r.is_finite for r in last.readings.values()):
            self._non_finite.append(last)
        elif last is not None:
            self._note_recovery(last)
        if self._non_finite and self._non_finite[0].scale is None:
            return self._non_finite_finding()
        return self._findings(lambda suspicion: min(suspicion.at_end, suspicion.needs))

    def new(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return those not reported before, and remember them."""
        fresh = []
        for finding in findings:
            keys = {(finding.kind, name) for name in finding.parameters}
            if not keys <= self._reported:
                self._reported |= keys
                fresh.append(finding)
        return fresh

    def disproved(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return those all of whose parameters have learned since."""
        return [
            f for f in findings if all((f.kind, name) in self._recovered for name in f.parameters)
        ]

    def _note_recovery(self, report: StepReport) -> None:
        for kind, name in self._reported:
            if (reading := report.readings.get(name)) is None or name not in self._history:
                continue
            # Weight decay moves what has a gradient of zero, but nothing that has none.
            moved = (
                reading.fingerprint != self._history[name].fingerprint and reading.group is not None
            )
            signs = {"zero_gradient": reading.peak, "no_gradient": reading.peak or moved}
            if signs.get(kind, moved and kind in ("not_updating", "not_in_optimizer")):
                self._recovered.add((kind, name))

    def _is_meant_to_wait(self, name: str, suspicion: Suspicion) -> bool:
        e = self._evidence[name]
        how = e.cause.how if e.cause else "unused"
        if (
            suspicion.kind == "no_gradient"
            and how == "unused"
            and self.averages.intersection(owners(name))
        ):
            return True
        is_idle = suspicion.kind in ("no_gradient", "zero_gradient") and how not in (
            "cut",
            "escaped",
        )
        return is_idle and self.experts.is_waiting(e.reading)

    def _assess_non_finite(self, report: StepReport) -> list[Finding]:
        self._non_finite.append(report)
        self.wants_trace = self._untraceable is None
        ready = report.traced or not self.wants_trace or len(self._non_finite) > 1
        if report.scale is not None:
            # A GradScaler finds its scale by overflowing. It is a fault if no scale would do.
            bad_loss = not math.isfinite(report.loss or 0)
            self.wants_trace &= bad_loss or report.scale <= 2
            ready = (bad_loss or report.scale <= 1) and len(self._non_finite) >= FEW_STEPS
        if not ready and not self._reported_non_finite:
            return []
        findings = self._non_finite_finding()
        self._reset_evidence()
        return findings

    def _non_finite_finding(self) -> list[Finding]:
        """Report NaN once in a fit: it spreads, so all that follows has the same cause."""
        if self._reported_non_finite or not self._non_finite:
            return []
        reports = self._non_finite
        if reports[0].scale is not None:  # the early ones also hold honest overflows
            reports = reports[-1:]
        first = reports[0]
        names = [n for n, r in first.readings.items() if not r.is_finite and self._watches(n)]
        if not names:
            return []
        self._reported_non_finite = True
        cause = next((report.non_finite for report in reports if report.non_finite), None)
        since = self._last_finite_step
        return [_messages.non_finite(names, cause, first.step, since, self._untraceable)]

    def _assess_finite(self, report: StepReport) -> list[Finding]:
        self._note_recovery(report)
        self.experts.note(report)
        self._gather(report)
        traceable = self._untraceable is None
        rules = Rules(
            self._evidence, self._patience, self._manual, traceable, report.step, report.epoch
        )
        suspicions = rules.suspicions()
        # An answer that took a trace to get is kept, or each periodic check would trace again.
        self._idle |= {
            name
            for name, e in self._evidence.items()
            if e.peak is None and e.cause and name not in suspicions and not e.history.has_learned
        }
        self._suspicions = {
            name: suspicion
            for name, suspicion in suspicions.items()
            if self._watches(name) and (suspicion.kind, name) not in self._reported
            if not (suspicion.kind == "no_gradient" and name in self._idle)
            if not self._is_meant_to_wait(name, suspicion)
        }
        findings = self._findings(lambda suspicion: suspicion.needs)
        if not self._suspicions:
            self._reset_evidence()
        self.wants_trace = traceable and any(map(self._needs_trace, self._suspicions))
        return findings

    def _needs_trace(self, name: str) -> bool:
        """Trace once to learn the cause, and again just before reporting it."""
        e, suspicion = self._evidence[name], self._suspicions[name]
        if suspicion.kind not in ("no_gradient", "zero_gradient"):
            return False
        return (e.cause is None and self._steps < FEW_STEPS) or e.steps == suspicion.needs - 1

    def _gather(self, report: StepReport) -> None:
        moved = set()
        for name, reading in report.readings.items():
            now = (report.step, report.epoch)
            history = self._history.setdefault(name, History(reading.fingerprint, now))
            if history.fingerprint != reading.fingerprint:
                history.fingerprint, history.moved_at = reading.fingerprint, now
                history.has_moved = True
                moved.add(name)
            history.has_learned |= bool(reading.peak)

        # Behind a zero-initialised layer gradients are zero until that layer moves.
        held = {name: r.group for name, r in report.readings.items() if r.peak and r.group}
        waiting = bool(held) and (moved.isdisjoint(held) or any(g.lr == 0 for g in held.values()))
        for name, reading in report.readings.items():
            first_lr = reading.group.lr if reading.group else None
            e = self._evidence.setdefault(name, Evidence(reading, self._history[name], first_lr))
            peak = largest([e.peak, reading.peak])
            if (peak is None, not peak) != (e.peak is None, not e.peak):
                e.steps, e.cause = 0, None
            e.reading, e.peak = reading, peak
            if e.cause == Cause("no_backward"):
                e.cause = None
            if (reading.peak is None) == (peak is None):
                e.cause = reading.cause or e.cause
            e.moved |= name in moved
            e.stepped |= reading.group is not None and reading.group.stepped
            e.steps += not (peak == 0 and waiting)

    def _findings(self, needed: Callable[[Suspicion], int]) -> list[Finding]:
        confirmed = {
            n: s for n, s in self._suspicions.items() if self._evidence[n].steps >= needed(s)
        }
        if any(suspicion.kind == "zero_gradient" for suspicion in confirmed.values()):
            # The layer after a dead one gets zero inputs, and belongs to the same finding.
            for name, suspicion in self._suspicions.items():
                cause = self._evidence[name].cause
                if cause is not None and cause.how == "zero_input":
                    confirmed[name] = suspicion
        for name, suspicion in confirmed.items():
            self._reported.add((suspicion.kind, name))
            del self._suspicions[name]
        in_order = {name: confirmed[name] for name in self._evidence if name in confirmed}
        return _messages.describe(in_order, self._evidence, self._untraceable)

    def _reset_evidence(self) -> None:
        self.wants_step = self.wants_trace = False
        self._steps = 0
        self._evidence, self._suspicions, self._non_finite = {}, {}, []
