"""What differs between kinds of target, and the plainest kind."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ext._core import logged_keys as keys
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._batches import Parts
from lightning_ext.modules._evaluation import Evaluation
from lightning_ext.modules._metrics import MetricSet, Warn
from lightning_ext.text import TaskName

Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
"""Column names, and rows."""


class Task:
    """Targets that only the loss understands. Other tasks know more about theirs."""

    name: ClassVar[TaskName | None] = None

    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        """Return the key that says which checkpoint is best, and which way is better."""
        return keys.VAL_LOSS, "min"

    def prepare(self, parts: Parts, loss: Any, padding: Callable[[], Tensor | None]) -> Parts:
        """Return a batch with the mask that the loss gets. ``padding`` gives the real positions."""
        return parts

    def evaluation(
        self, loss: MaskedLossBase, metrics: Mapping[str, Metric], device: torch.device, warn: Warn
    ) -> Evaluation:
        """Return an empty evaluation, which computes the user's ``metrics`` and the task's own."""
        return Evaluation(loss, MetricSet(metrics, device, warn))

    def decode(self, output: Tensor, inputs: Sequence[Any] | None) -> list[Any]:
        """Return what `prediction_table` needs of each row of a batch, as plain values.

        Args:
            output: The model's.
            inputs: All the examples as they were read, if they are known.
        """
        return list(output.unsqueeze(-1).flatten(1).tolist())

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        """Return the predictions file's content, from what `decode` gave for all rows."""
        width = max(map(len, decoded), default=0)
        return [f"output_{column}" for column in range(width)], decoded
