"""Keep one bad batch from ruining a run, and name its row and its line."""

from lightning_ext.callbacks.step_guard._callback import StepGuard
from lightning_ext.callbacks.step_guard._incident import Incident, StepGuardError, StepGuardWarning

__all__ = ["Incident", "StepGuard", "StepGuardError", "StepGuardWarning"]
