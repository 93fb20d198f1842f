"""Trace a training step, weigh what it shows, and word the findings."""

from lightning_ext._diagnosis._findings import (
    Finding,
    FindingsError,
    GradientFlowError,
    GradientFlowWarning,
    LossCheckError,
    LossCheckWarning,
)
from lightning_ext._diagnosis._flow._evidence import FEW_STEPS
from lightning_ext._diagnosis._flow._explain import no_gradient, unused_under_ddp
from lightning_ext._diagnosis._flow._judge import Judge
from lightning_ext._diagnosis._flow._observer import Observer, Rates, learning_rates
from lightning_ext._diagnosis._flow._readings import Reading, StepReport, largest, merge
from lightning_ext._diagnosis._inventory import Inventory, averages, owner, owners, take_inventory
from lightning_ext._diagnosis._loss._course import Course
from lightning_ext._diagnosis._loss._first_steps import FirstSteps
from lightning_ext._diagnosis._loss._verdict import Case, Verdict, examine
from lightning_ext._diagnosis._steps._incident import (
    Incident,
    StepGuardError,
    StepGuardWarning,
    describe_incident,
    too_many_skips,
)
from lightning_ext._diagnosis._steps._inquiry import Fault, inquire, overflows_only
from lightning_ext._diagnosis._steps._spikes import Level
from lightning_ext._diagnosis._tracing._reruns import MicroBatch

__all__ = [
    "FEW_STEPS",
    "Case",
    "Course",
    "Fault",
    "Finding",
    "FindingsError",
    "FirstSteps",
    "GradientFlowError",
    "GradientFlowWarning",
    "Incident",
    "Inventory",
    "Judge",
    "Level",
    "LossCheckError",
    "LossCheckWarning",
    "MicroBatch",
    "Observer",
    "Rates",
    "Reading",
    "StepGuardError",
    "StepGuardWarning",
    "StepReport",
    "Verdict",
    "averages",
    "describe_incident",
    "examine",
    "inquire",
    "largest",
    "learning_rates",
    "merge",
    "no_gradient",
    "overflows_only",
    "owner",
    "owners",
    "take_inventory",
    "too_many_skips",
    "unused_under_ddp",
]
