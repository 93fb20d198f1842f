"""Tell layers that they are being traced for ONNX, which lacks some of torch's operators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_tracing = False


@contextmanager
def tracing_for_onnx() -> Iterator[None]:
    """Make `in_onnx_export` true inside ``torch.export``, where torch's own flag is not set."""
    global _tracing
    before, _tracing = _tracing, True
    try:
        yield
    finally:
        _tracing = before


def in_onnx_export() -> bool:
    """Say whether the running call is to become an ONNX graph."""
    return (_tracing and torch.compiler.is_compiling()) or torch.onnx.is_in_onnx_export()
