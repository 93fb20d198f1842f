"""Keep one bad batch from ruining a run, and name its row and its line."""

from lightning_ext._diagnosis import Incident, StepGuardError, StepGuardWarning
from lightning_ext.callbacks.step_guard._callback import StepGuard

__all__ = ["Incident", "StepGuard", "StepGuardError", "StepGuardWarning"]
