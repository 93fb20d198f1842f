"""Trained models as folders that run without torch."""

from lightning_ext.export._export import export_onnx

__all__ = ["export_onnx"]
