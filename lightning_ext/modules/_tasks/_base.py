"""What differs between kinds of target, and the plainest kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ext._core import logged_keys as keys
from lightning_ext.losses import MaskedLossBase
from lightning_ext.modules._batches import Parts
from lightning_ext.modules._evaluation import Evaluation, Table as Table
from lightning_ext.modules._metrics import MetricSet, Warn
from lightning_ext.modules._tasks._mistakes import Mistakes
from lightning_ext.text import TaskName, Tokenizer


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

    def decode(self, output: Tensor, *, with_inputs: bool) -> list[Any]:
        """Return what `prediction_table` needs of each row of a batch, as plain values.

        Args:
            output: The model's.
            with_inputs: Whether `prediction_table` will get the examples too.
        """
        return list(output.unsqueeze(-1).flatten(1).tolist())

    def prediction_table(self, decoded: list[Any], inputs: Sequence[Any] | None) -> Table:
        """Return the predictions file's content, from what `decode` gave for all rows."""
        width = max(map(len, decoded), default=0)
        return [f"output_{column}" for column in range(width)], decoded


@dataclass(frozen=True)
class NamedTask(Task):
    """The task of a sequence model, which has a name for each of its outputs.

    Attributes:
        labels: Those names, once they are known.
        tokenizer: For a model of text.
    """

    labels: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None

    @property
    def steepness(self) -> float:
        """How large the default loss's gradients are, where those of cross-entropy are 1."""
        return 1.0

    def check_outputs(self, loss: MaskedLossBase) -> None:
        """Refuse a number of outputs that the loss cannot train."""

    def as_columns(self, target: Tensor) -> Tensor:
        """Return a DataModule's targets as floats ``[batch, outputs]``, with NaN where unknown."""
        return target.float()

    def input_table(self, inputs: Sequence[Any] | None, rows: int) -> Table:
        """Return the predictions file's first columns: the text, the two of a pair, or a number."""
        if inputs is None:
            return ["text"], [[f"row {index}"] for index in range(rows)]
        if self.tokenizer is not None and self.tokenizer.separator is not None:
            return ["text", "second_text"], inputs
        return ["text"], [[text] for text in inputs]


class TaskEvaluation(Evaluation):
    """An evaluation with scores of its own, which keeps the worst mistakes."""

    def __init__(self, task: NamedTask, loss: MaskedLossBase, metrics: MetricSet) -> None:
        super().__init__(loss, metrics)
        self._mistakes = Mistakes(task.tokenizer)

    def add(self, batch: Any, terms: Any) -> None:
        super().add(batch, terms)
        self._mistakes.end_batch(len(terms.source[0]))

    def _has_metrics(self) -> bool:
        return True


def constant(name: str) -> str:
    """Return the name of what the best constant answer gets for a score."""
    return keys.CONSTANT_PREFIX + name
