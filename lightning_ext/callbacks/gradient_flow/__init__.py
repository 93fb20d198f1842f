"""Say why a model is not learning, and on which line."""

from lightning_ext.callbacks._check import Finding
from lightning_ext.callbacks.gradient_flow._callback import (
    GradientFlowCheck,
    GradientFlowError,
    GradientFlowWarning,
    check_gradient_flow,
)

__all__ = [
    "Finding",
    "GradientFlowCheck",
    "GradientFlowError",
    "GradientFlowWarning",
    "check_gradient_flow",
]
