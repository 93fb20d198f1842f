"""One loader's loss and metrics over a validation or test run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_ext._core import leaves_of, map_tensors, read_numbers
from lightning_ext.losses import LossTerms, MaskedLossBase
from lightning_ext.modules._metrics import MetricInputs, MetricSet
from lightning_ext.modules._step_result import source_of
from lightning_ext.stats import Gather

Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
"""Column names, and rows."""


@dataclass
class Breakdown:
    """What an evaluation has to show besides numbers: columns and rows, and ways to draw."""

    tables: dict[str, Table] = field(default_factory=dict)
    pictures: dict[str, Callable[[], Any]] = field(default_factory=dict)


class Evaluation:
    """Collects a loader's batches on one rank. Methods that take ``gather`` combine the ranks."""

    def __init__(self, loss: MaskedLossBase, metrics: MetricSet) -> None:
        self._loss = loss
        self._metrics = metrics
        self._sums: list[Tensor] = []  # each batch's total, then its count

    def add(self, batch: Any, terms: LossTerms) -> None:
        """Add a batch's loss and metrics."""
        self._sums += terms.total.detach(), terms.count.detach()
        self.add_metrics(batch, terms)

    def add_metrics(self, batch: Any, terms: LossTerms) -> None:
        """Add a batch to the metrics alone. Without ``batch``, no example of it is kept."""
        output, target, mask = source_of(terms) or (None, None, None)
        if target is not None and self._has_metrics():
            with torch.no_grad():
                counted = self._counted(output, target, mask)
                output, target = map_tensors(Tensor.detach, (output, target))
                self._update(batch, output, target, counted)

    def _counted(self, output: Any, target: Any, mask: Any) -> Tensor:
        """Return the unmasked elements, or the rows if outputs and targets do not line up."""
        first = next(leaf for leaf in leaves_of(output) if isinstance(leaf, Tensor))
        if not isinstance(target, Tensor):
            return torch.ones(len(first), dtype=torch.bool, device=first.device)
        counted = self._loss.counted(output, target, mask)
        lines_up = first is output and output.shape[: counted.ndim] == counted.shape
        return counted if lines_up or counted.ndim < 2 else counted.flatten(1).any(1)

    def loss_sums(self, gather: Gather) -> Tensor:
        """Return ``[total, count]``, added up in float64 on the host."""
        numbers = read_numbers(self._sums)
        local = [sum(numbers[0::2]), sum(numbers[1::2])]
        return torch.tensor(gather(local), dtype=torch.float64).sum(0)

    def calibrate(self, gather: Gather) -> None:
        """Let these rows decide how the model's outputs are read from now on."""

    def scores(self, gather: Gather) -> dict[str, Tensor]:
        """Return the metrics, one number a name."""
        return self._metrics.compute()

    def breakdown(self, gather: Gather) -> Breakdown:
        """Return the tables and pictures."""
        return Breakdown()

    def _has_metrics(self) -> bool:
        return bool(self._metrics)

    def _update(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        self._metrics.update(MetricInputs(output, target, counted, self._loss.to_predictions))
