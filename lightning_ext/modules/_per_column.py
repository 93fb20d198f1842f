"""A metric for each column, and what must be known about a metric to feed it."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric, classification, regression
from torchmetrics.wrappers.abstract import WrapperMetric
from torchmetrics.wrappers.transformations import MetricInputTransformer

from lightning_ext._core import InputError, read_numbers
from lightning_ext._lightning import gather_all, gather_metric_state

AnyMetric = TypeVar("AnyMetric", bound=Metric)

# These measure elements against each other. So pooled columns flatter them, and targets that are
# all equal leave them undefined.
_COMPARING = (
    regression.R2Score,
    regression.ExplainedVariance,
    regression.RelativeSquaredError,
    regression.PearsonCorrCoef,
    regression.SpearmanCorrCoef,
    regression.KendallRankCorrCoef,
    classification.BinaryPrecisionRecallCurve,  # AUROC and average precision derive from it
    classification.BinaryMatthewsCorrCoef,
    classification.BinaryCohenKappa,
)


class PerColumn(WrapperMetric):
    """Computes a metric for each column, over that column's known targets.

    Columns are the targets' last dimension. As a module's metric named ``mae`` it logs
    ``val/mae/<column>`` for each, and their mean as ``val/mae``. A column with no known target is
    NaN, and is left out of the mean. For R², a correlation or an AUROC, so is a column whose
    targets are all equal.

    Args:
        metric: A torchmetrics object for one column. It must return one number.
        names: The columns' names. Without them, they are numbered from 0.

    Example:
        >>> from torchmetrics import MeanAbsoluteError
        >>> mae = PerColumn(MeanAbsoluteError(), names=["pm25", "ozone"])
        >>> mae.update(torch.zeros(2, 2), torch.tensor([[1.0, 10.0], [3.0, torch.nan]]))
        >>> mae.compute()
        {'pm25': tensor(2.), 'ozone': tensor(10.)}
    """

    def __init__(self, metric: Metric, names: Sequence[str] | None = None) -> None:
        super().__init__()
        if not isinstance(metric, Metric):
            raise InputError(f"metric is {metric!r}, but must be a torchmetrics object.")
        if getattr(metric, "num_outputs", 1) > 1 or getattr(metric, "num_labels", None):
            raise InputError(
                f"{type(metric).__name__} is set up for several columns, but PerColumn gives it "
                "one at a time. Leave num_outputs out, or take a multi-label metric's binary form."
            )
        self.names = None if names is None else [str(name) for name in names]
        if isinstance(names, str) or len(set(self.names or ())) < len(self.names or ()):
            raise InputError(f"names is {names!r}, but must list a different name for each column.")
        self.metric = metric
        self.columns = nn.ModuleList()
        self._targets_seen: list[set[float]] = []  # of each column, up to two different ones

    def update(self, preds: Tensor, target: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            preds: ``[..., columns]``, or with further dimensions after that, such as classes.
            target: ``[..., columns]``. A flat one is a single column.
            mask: True where a target is known. By default, where it is not NaN.
        """
        known = ~target.isnan() if mask is None else mask.bool()
        if not preds.shape[: known.ndim] == target.shape[: known.ndim] == known.shape:
            raise InputError(
                f"PerColumn got predictions of shape {tuple(preds.shape)} and targets of shape "
                f"{tuple(target.shape)}, but both must start with {tuple(known.shape)}."
            )
        if known.ndim == 1:
            preds, target, known = preds.unsqueeze(1), target.unsqueeze(1), known.unsqueeze(1)
        width, last = known.shape[-1], known.ndim - 1
        if self.names is not None and len(self.names) != width:
            raise InputError(
                f"PerColumn has {len(self.names)} names, but the targets have {width} columns."
            )
        self._widen_to(width)
        preds, target, known = (t.flatten(0, last - 1) for t in (preds, target, known))
        # With each column's known rows first, one device sync serves all the columns.
        order = known.to(torch.uint8).argsort(dim=0, descending=True, stable=True)
        extremes: list[tuple[int, Tensor]] = []
        for column, count in enumerate(known.sum(0).tolist()):
            if count:
                rows = order[:count, column]
                values = targets_for(self.metric, target[rows, column])
                self._column(column).update(preds[rows, column], values)
                if len(self._targets_seen[column]) < 2:
                    extremes += [(column, end) for end in values.float().aminmax()]
        ends = read_numbers([end for _, end in extremes])
        for (column, _), end in zip(extremes, ends, strict=True):
            self._targets_seen[column].add(end)

    def compute(self) -> dict[str, Tensor]:
        """Return each column's score, over all ranks."""
        return self._scores(gather_all(self._targets_seen) if self.metric.sync_on_compute else [])

    def _scores(self, by_rank: list[list[set[float]]]) -> dict[str, Tensor]:
        self._widen_to(max([len(self.names or ()), *map(len, by_rank)]))
        needed = 2 if compares_elements(self.metric) else 1
        scores = {}
        for column, own in enumerate(self._targets_seen):
            seen = own.union(*(rank[column] for rank in by_rank if column < len(rank)))
            score = self._column(column).compute() if len(seen) >= needed else math.nan
            if not isinstance(score, Tensor | float) or torch.as_tensor(score).numel() != 1:
                raise InputError(
                    f"PerColumn needs a metric that gives one number, which "
                    f"{type(self.metric).__name__} does not."
                )
            name = str(column) if self.names is None else self.names[column]
            scores[name] = torch.as_tensor(score, device=self.device).reshape(()) * 1.0
        return scores

    def forward(self, preds: Tensor, target: Tensor, mask: Tensor | None = None) -> Any:
        """Add a batch, and return that batch's own scores, on this rank."""
        self.update(preds, target, mask)
        alone = PerColumn(self.metric, self.names).to(self.device)
        alone.update(preds, target, mask)
        for part in alone.columns.modules():
            if isinstance(part, Metric):
                part.distributed_available_fn = lambda: False
        return alone._scores([])

    def reset(self) -> None:
        super().reset()
        self.columns, self._targets_seen = nn.ModuleList(), []

    def _widen_to(self, width: int) -> None:
        for _ in range(len(self.columns), width):
            self.columns.append(fresh_copy(self.metric))
            self._targets_seen.append(set())

    def _column(self, index: int) -> Any:
        return self.columns[index]


def fresh_copy(metric: AnyMetric) -> AnyMetric:
    """Return an empty copy of a metric, which copes with ranks that have seen nothing."""
    copied: Any = metric.clone()
    copied.reset()
    for part in copied.modules():
        if isinstance(part, Metric) and part.dist_sync_fn is None:
            part.dist_sync_fn = gather_metric_state
    return copied  # type: ignore[no-any-return]


def compares_elements(metric: Metric) -> bool:
    """Say whether a metric is, or wraps, one such as R², a correlation or an AUROC."""
    return any(isinstance(part, _COMPARING) for part in metric.modules())


def is_from(package: str, definition: Any) -> bool:
    """Say whether a package or subpackage defines a class or a function."""
    return str(definition.__module__).startswith(f"{package}.")


def targets_for(metric: Metric, target: Tensor, *, distributions: bool = True) -> Tensor:
    """Return float targets as whole labels for a classification metric, which refuses floats.

    Args:
        metric: Any other kind gets the targets as they are.
        target: ``[n]``, or ``[n, ...]``.
        distributions: Whether rows of two-dimensional targets are distributions over classes.
    """
    # An update of the user's own, or a wrapper that transforms its inputs, may want the floats.
    updates = [type(part).update for part in metric.modules() if isinstance(part, Metric)]
    is_stock = all(is_from("torchmetrics", update) for update in updates)
    transforms = any(isinstance(part, MetricInputTransformer) for part in metric.modules())
    classifies = any(is_from("torchmetrics.classification", update) for update in updates)
    if transforms or not (is_stock and classifies and torch.is_floating_point(target)):
        return target
    return target.argmax(1) if distributions and target.ndim == 2 else target.round().long()
