"""One loader's loss and metrics over a validation or test run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_ext._core import InputError
from lightning_ext._lightning import gather_for, gather_metric_state
from lightning_ext.losses import LossTerms, at_least_float32

Metrics = Metric | MetricCollection | Sequence[Metric] | Mapping[str, Metric]


def name_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Return the metrics by the names that they are logged under."""
    if isinstance(metrics, MetricCollection | Mapping):
        named = dict(metrics.items())
    else:
        listed = metrics if isinstance(metrics, Sequence) else [] if metrics is None else [metrics]
        named = {type(metric).__name__: metric for metric in listed}
        if len(named) < len(listed):
            raise InputError("metrics holds two of one class. Pass a dictionary that names them.")
    for name, metric in named.items():
        if not isinstance(metric, Metric):
            raise InputError(f"metrics holds {metric!r}, but must hold torchmetrics objects.")
        if name == "loss":
            raise InputError("metrics holds the name 'loss', which is taken. Choose another.")
    return named


@dataclass
class Report:
    """What an evaluation has to show besides numbers: columns and rows, and ways to draw."""

    tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = field(default_factory=dict)
    pictures: dict[str, Callable[[], Any]] = field(default_factory=dict)


class Evaluation:
    """Collects a loader's batches on one rank, and combines the ranks at the end.

    Args:
        metrics: Copied, not changed.
        device: Where the batches are.
        to_predictions: Turns outputs into what metrics take. Left to itself, torchmetrics guesses
            for each batch whether it holds logits, so a score would depend on the batch size.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        device: torch.device,
        to_predictions: Callable[[Tensor], Tensor] = torch.clone,
    ) -> None:
        self._to_predictions = to_predictions
        self.metrics = {name: metric.clone().to(device) for name, metric in metrics.items()}
        for metric in self.metrics.values():
            metric.reset()
            for part in metric.modules():
                if isinstance(part, Metric) and part.dist_sync_fn is None:
                    part.dist_sync_fn = gather_metric_state
        self._terms: list[LossTerms] = []

    def add_loss(self, terms: LossTerms) -> None:
        """Add a batch's loss."""
        self._terms.append(terms)

    def add(self, batch: Any, output: Tensor, target: Tensor, counted: Tensor) -> None:
        """Show the metrics the elements of a batch that count."""
        if counted.any():
            self._update(output[counted], target[counted])

    def _update(self, output: Tensor, target: Tensor) -> None:
        output = self._to_predictions(output.to(at_least_float32(output.dtype)))
        for metric in self.metrics.values():
            metric.update(output, target)

    def loss_terms(self, trainer: Trainer) -> LossTerms:
        """Return the total and count of all ranks, added up in float64 on the host."""
        local = [0.0, 0.0]
        if self._terms:
            columns = zip(*((terms.total, terms.count) for terms in self._terms), strict=True)
            local = [sum(torch.stack(column).tolist()) for column in columns]
        total, count = torch.tensor(gather_for(trainer)(local), dtype=torch.float64).sum(0)
        return LossTerms(total, count)

    def scores(self) -> dict[str, Tensor]:
        """Return the metrics of all ranks, one number a name."""
        scores = {}
        for name, metric in self.metrics.items():
            result = compute(metric)
            for key, value in result.items() if isinstance(result, dict) else [("", result)]:
                full_name = f"{name}_{key}" if key else name
                if not isinstance(value, Tensor) or value.ndim > 1:
                    rank_zero_warn(f"The metric {full_name} is not logged: it is not a number.")
                elif value.numel() == 1:
                    scores[full_name] = value.squeeze()
                else:
                    scores |= {f"{full_name}_{i}": item for i, item in enumerate(value)}
        return scores

    def report(self, trainer: Trainer) -> Report:
        """Return the tables and pictures of all ranks."""
        return Report()


def compute(metric: Metric) -> Tensor:
    """Compute a metric over all ranks, some of which may have had nothing to add."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*called before the ``update``")
        result: Tensor = metric.compute()
    return result
