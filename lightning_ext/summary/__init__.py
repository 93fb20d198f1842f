"""Record named values from anywhere in a model. A ``SummaryCollector`` logs them.

A call does nothing outside a training step, on a step when no collector logs its collection,
inside compiled code, or in activation checkpointing's second pass. So it can stay in a model for
good. A value that is costly to compute can be passed as a function, which is called only if needed.

Example:
    >>> import torch
    >>> from lightning_ext import summary
    >>> class Gate(torch.nn.Module):
    ...     def forward(self, x):
    ...         opening = x.sigmoid()
    ...         summary.scalar("gate/opening", opening)
    ...         return x * opening
    >>> Gate()(torch.zeros(2))
    tensor([0., 0.])
"""

from lightning_ext.summary._calls import histogram, image, moving_average, scalar, statistics, text
from lightning_ext.summary._recorder import (
    DEFAULT_COLLECTION as DEFAULT_COLLECTION,
    Recorder as Recorder,
    Recording as Recording,
    can_record as can_record,
)

__all__ = ["histogram", "image", "moving_average", "scalar", "statistics", "text"]
