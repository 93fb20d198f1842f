"""What the tasks with named classes share: their loss, calibration and scores by class."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_ext._core import InputError
from lightning_ext.losses import MaskedCrossEntropyLoss, MaskedLossBase
from lightning_ext.modules._evaluation import Table
from lightning_ext.modules._tasks._base import NamedTask
from lightning_ext.modules._tasks._calibration import Calibration

MISTAKE_COLUMNS = ("input", "label", "predicted", "probability")


@dataclass(frozen=True)
class ClassTask(NamedTask, ABC):
    """A task whose outputs are logits, with classes last.

    Attributes:
        calibration: Shared by all copies of a model's task.
    """

    calibration: Calibration = field(default_factory=Calibration)

    @abstractmethod
    def default_loss(self, weight: Sequence[float] | None, smoothing: float) -> MaskedLossBase:
        """Return the loss for a model that is given none."""

    @abstractmethod
    def balanced_loss(self, counts: Tensor, smoothing: float) -> MaskedLossBase:
        """Return the loss that weighs rare classes up, from the training rows' `count`."""

    @abstractmethod
    def count(self, target: Tensor) -> Tensor:
        """Return ``[2, classes]``: how often each class is present in targets, and is known."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's calibrated probability."""

    def check_outputs(self, loss: MaskedLossBase) -> None:
        if not self.labels or not isinstance(loss, MaskedCrossEntropyLoss):
            return
        if len(self.labels) == 1:
            raise InputError(
                "num_classes is 1, so every answer would be right. For yes or no, use two classes, "
                "or one with task='multilabel'."
            )
        if loss.weight is not None and loss.weight.shape != (len(self.labels),):
            raise InputError(
                f"class_weights holds {loss.weight.numel()} weights, but there are "
                f"{len(self.labels)} classes: {', '.join(self.labels[:20])}."
            )


def class_table(
    labels: Sequence[str], hits: Tensor, predicted: Tensor, support: Tensor, **more: list[object]
) -> Table:
    """Return each class's scores, from how often it was found, predicted and present."""
    columns = [hits / predicted, hits / support, f1_scores(hits, predicted, support)]
    shares = [column.nan_to_num(0).double().round(decimals=4).tolist() for column in columns]
    rows = zip(labels, *shares, support.tolist(), *more.values(), strict=True)
    return ("class", "precision", "recall", "f1", "support", *more), list(rows)


def f1_scores(hits: Tensor, predicted: Tensor, support: Tensor) -> Tensor:
    """Return each class's F1, which is NaN for one that neither occurs nor is predicted."""
    return 2 * hits / (predicted + support)
