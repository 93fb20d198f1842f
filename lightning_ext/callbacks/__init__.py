"""Callbacks for any ``LightningModule``. They write to all of a Trainer's loggers."""

from lightning_ext.callbacks._collector import SummaryCollector
from lightning_ext.callbacks._exact_accumulation import ExactAccumulation
from lightning_ext.callbacks._histograms import HistogramSummary
from lightning_ext.callbacks._history import ScalarHistory
from lightning_ext.callbacks._log_file import LogFile
from lightning_ext.callbacks._moving_average import MovingAverageSummary
from lightning_ext.callbacks._periodic import Periodic
from lightning_ext.callbacks._printer import ScalarPrinter
from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, check_gradient_flow
from lightning_ext.callbacks.step_guard import StepGuard

__all__ = [
    "ExactAccumulation",
    "GradientFlowCheck",
    "HistogramSummary",
    "LogFile",
    "MovingAverageSummary",
    "Periodic",
    "ScalarHistory",
    "ScalarPrinter",
    "StepGuard",
    "SummaryCollector",
    "check_gradient_flow",
]
