"""What the checks and the guard reported of a run, in order and without repeats."""

import re
from dataclasses import dataclass, field

from lightning_ext._core import logged_keys as keys
from lightning_ext.report._run import Run
from lightning_ext.report._summaries import Record

_SOURCES = {
    keys.FLOW_FINDINGS: "GradientFlowCheck",
    keys.LOSS_FINDINGS: "LossCheck",
    keys.INCIDENTS: "StepGuard",
}
# What differs between two incidents that are alike. The quoted line and its number do not.
_PARTICULARS = re.compile(r"(?m)^  (Batch|Saved): .*\n?|(?<=\s)(?<!line )-?\d[\d.e+-]*")


@dataclass(frozen=True)
class Reported:
    """A finding, or an incident with the later ones that read alike."""

    source: str
    step: int
    text: str
    repeats: list[Record] = field(default_factory=list)


def reported(run: Run) -> list[Reported]:
    """Return all that has not been withdrawn, earliest first."""
    texts = [(key, record) for key in _SOURCES for record in run.summaries.texts.get(key, [])]
    notices = [r["text"] for _, r in texts if r["text"].startswith(keys.WITHDRAWN)]
    gone = {*notices, *(notice.partition("\n")[2] for notice in notices)}
    causes: dict[str, Reported] = {}
    for key, record in sorted(texts, key=lambda entry: entry[1]["step"]):
        if (text := record["text"]) in gone:
            continue
        cause = _PARTICULARS.sub("", f"{text}\n") if key == keys.INCIDENTS else text
        if cause in causes:
            causes[cause].repeats.append(record)
        else:
            causes[cause] = Reported(
                _SOURCES[key], record["step"], text.removeprefix("StepGuard: ")
            )
    return list(causes.values())


def count_faults(run: Run) -> int:
    """Return how many findings of the two checks stand."""
    return sum(one.source != _SOURCES[keys.INCIDENTS] for one in reported(run))


def count_skips(run: Run) -> int:
    """Return how many steps the guard has skipped."""
    skipped = run.scalars.get(keys.SKIPPED_STEPS)
    return 0 if skipped is None else int(skipped.finite().values.max(initial=0))
