"""Exact histograms and statistics of tensors, computed where the tensors are."""

from lightning_ext.stats._histogram import Histogram
from lightning_ext.stats._measure import histogram, histograms

__all__ = ["Histogram", "histogram", "histograms"]
