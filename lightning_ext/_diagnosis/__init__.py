"""Trace a training step, weigh what it shows, and word the findings."""

from lightning_ext._diagnosis._evidence import FEW_STEPS
from lightning_ext._diagnosis._explain import no_gradient, unused_under_ddp
from lightning_ext._diagnosis._findings import Finding, GradientFlowError, GradientFlowWarning
from lightning_ext._diagnosis._inventory import Inventory, owner, take_inventory
from lightning_ext._diagnosis._judge import Judge
from lightning_ext._diagnosis._observer import Observer, Rates, learning_rates
from lightning_ext._diagnosis._readings import Reading, StepReport, largest, merge

__all__ = [
    "FEW_STEPS",
    "Finding",
    "GradientFlowError",
    "GradientFlowWarning",
    "Inventory",
    "Judge",
    "Observer",
    "Rates",
    "Reading",
    "StepReport",
    "largest",
    "learning_rates",
    "merge",
    "no_gradient",
    "owner",
    "take_inventory",
    "unused_under_ddp",
]
