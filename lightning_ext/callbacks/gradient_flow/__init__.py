"""Say why a model is not learning, and on which line."""

from lightning_ext._diagnosis import Finding, GradientFlowError, GradientFlowWarning
from lightning_ext.callbacks.gradient_flow._callback import GradientFlowCheck
from lightning_ext.callbacks.gradient_flow._function import check_gradient_flow

__all__ = [
    "Finding",
    "GradientFlowCheck",
    "GradientFlowError",
    "GradientFlowWarning",
    "check_gradient_flow",
]
