"""What training logs: each step's and each epoch's losses, as totals over counts."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import logged_keys as keys
from lightning_ext._lightning import Throughput, is_logging_step
from lightning_ext.losses import LOSS_TERMS_KEY, NAMED_TERMS_KEY, LossTerms
from lightning_ext.modules._objective import Weight, objective_value
from lightning_ext.modules._step_result import ONLY, StepResult
from lightning_ext.writers import writer_for


class TrainingLog:
    """Takes each accumulation window's sums.

    Attributes:
        epoch: ``[losses, 2]``: the totals and counts of the epoch so far, over all ranks.
    """

    def __init__(self) -> None:
        self.epoch: Tensor | None = None
        self.throughput = Throughput()
        self._earlier: Tensor | None = None

    def drop_window(self) -> None:
        """Take the last window out of the epoch's loss again."""
        self.epoch = self._earlier

    def add_window(
        self, names: Sequence[str], sums: Tensor, weights: Sequence[Weight], trainer: Trainer
    ) -> None:
        """Take ``[losses, 3]``, the totals, counts and elements of a window that has closed."""
        terms = sums[:, :2]
        self._earlier = self.epoch
        self.epoch = terms if self.epoch is None else self.epoch.to(terms.device) + terms
        self.throughput.add(sums[:, 2])
        losses = losses_by_key(keys.TRAIN, keys.LOSS, names, terms, weights)
        # Not self.log: it is slower, and would write a stale loss for a step with nothing to count.
        trainer.callback_metrics.update(losses)
        if not is_logging_step(trainer):
            return
        counts = dict(zip(names, terms[:, 1].tolist(), strict=True))
        counts[ONLY] = sum(counts.values())
        counted = {keys.key(keys.TRAIN, keys.LOSS, of=name) for name in counts if counts[name]}
        scalars: dict[str, Any] = {key: loss for key, loss in losses.items() if key in counted}
        if (rate := trainer.optimizers[0].param_groups[0].get("lr")) is not None:
            scalars[keys.LEARNING_RATE] = rate
        writer_for(trainer).scalars(scalars | self.throughput.read())


def losses_by_key(
    stage: str,
    name: str,
    names: Sequence[str],
    sums: Tensor,
    weights: Sequence[Weight],
    loader: int | None = None,
) -> dict[str, Tensor]:
    """Return the objective, and each named loss's mean, from ``[losses, (total, count)]``."""
    total, count = sums.unbind(1)
    means = zip(names, (total / count).unbind(), strict=True)
    losses = {keys.key(stage, name, loader, of=of): mean for of, mean in means}
    if ONLY in names:
        return losses
    return {keys.key(stage, name, loader): objective_value(sums, weights)} | losses


def terms_for_callbacks(
    result: StepResult, closed: Tensor | None, weights: Sequence[Weight]
) -> dict[str, Any]:
    """Return a step's detached terms. ``closed`` holds its window's sums, if it ends one."""
    if ONLY in result:
        return {LOSS_TERMS_KEY: result[ONLY].detach()}
    named = {name: terms.detach() for name, terms in result.items()}
    # The objective has no count of its own, so each step's weighs the same.
    whole = LossTerms(torch.zeros(()), torch.zeros(()))
    if closed is not None:
        counted = closed[:, 1].sum() > 0
        whole = LossTerms(objective_value(closed, weights).where(counted, 0), counted.float())
    return {LOSS_TERMS_KEY: whole, NAMED_TERMS_KEY: named}
