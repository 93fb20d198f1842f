"""Trace a training step, weigh what it shows, and word the findings."""

from lightning_ext._diagnosis._findings import Finding, GradientFlowError, GradientFlowWarning
from lightning_ext._diagnosis._flow._evidence import FEW_STEPS
from lightning_ext._diagnosis._flow._explain import no_gradient, unused_under_ddp
from lightning_ext._diagnosis._flow._judge import Judge
from lightning_ext._diagnosis._flow._observer import Observer, Rates, learning_rates
from lightning_ext._diagnosis._flow._readings import Reading, StepReport, largest, merge
from lightning_ext._diagnosis._inventory import Inventory, owner, take_inventory
from lightning_ext._diagnosis._steps._incident import (
    Incident,
    StepGuardError,
    StepGuardWarning,
    describe_incident,
    too_many_skips,
)
from lightning_ext._diagnosis._steps._inquiry import Fault, MicroBatch, inquire, overflows_only
from lightning_ext._diagnosis._steps._spikes import Level

__all__ = [
    "FEW_STEPS",
    "Fault",
    "Finding",
    "GradientFlowError",
    "GradientFlowWarning",
    "Incident",
    "Inventory",
    "Judge",
    "Level",
    "MicroBatch",
    "Observer",
    "Rates",
    "Reading",
    "StepGuardError",
    "StepGuardWarning",
    "StepReport",
    "describe_incident",
    "inquire",
    "largest",
    "learning_rates",
    "merge",
    "no_gradient",
    "overflows_only",
    "owner",
    "take_inventory",
    "too_many_skips",
    "unused_under_ddp",
]
