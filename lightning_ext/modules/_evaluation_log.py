"""What a validation or test run logs, over all of its loaders and losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_ext._core import logged_keys as keys
from lightning_ext._lightning import current_step, gather_for, running_loaders
from lightning_ext.modules._evaluation import Breakdown, Evaluation
from lightning_ext.modules._objective import Weight
from lightning_ext.modules._training_log import losses_by_key
from lightning_ext.writers import writer_for

Evaluations = dict[str, Evaluation]
"""One loader's, by the name of the loss."""


class EvaluationLog:
    """Holds each loader's evaluations until the run ends.

    Attributes:
        by_loader: Those that are under way, by ``dataloader_idx``.
    """

    def __init__(self) -> None:
        self.by_loader: dict[int, Evaluations] = {}
        self._undrawn: dict[str, Callable[[], Any]] = {}

    def finish(
        self,
        stage: str,
        empty: Callable[[], Evaluations],
        weights: Sequence[Weight],
        trainer: Trainer,
    ) -> dict[str, Tensor]:
        """Combine the ranks, write the tables, and return the scores. An own step leaves none.

        Args:
            stage: What the keys start with.
            empty: Makes evaluations for a loader that gave this rank no batch.
            weights: Those of the losses.
            trainer: The running one.
        """
        by_loader, self.by_loader = self.by_loader, {}
        if not trainer.strategy.reduce_boolean_decision(bool(by_loader), all=False):
            return {}
        num_loaders, gather = len(running_loaders(trainer)), gather_for(trainer)
        scores: dict[str, Tensor] = {}
        pooled = []
        for index in range(num_loaders):
            evaluations = by_loader.get(index) or empty()
            names, loader = list(evaluations), index if num_loaders > 1 else None
            pooled.append(sums := torch.stack([e.loss_sums(gather) for e in evaluations.values()]))
            scores |= losses_by_key(stage, keys.LOSS, names, sums, weights, loader)
            for (of, evaluation), count in zip(evaluations.items(), sums[:, 1], strict=True):
                key = partial(keys.key, stage, loader=loader, of=of)
                if count:
                    scores |= {key(name): v for name, v in evaluation.scores(gather).items()}
                if trainer.sanity_checking:
                    continue
                if count:
                    self._write(evaluation.breakdown(gather), key, trainer)
                else:
                    rank_zero_warn(f"{key(keys.LOSS)} is NaN, because every target is masked.")
        return scores | losses_by_key(stage, keys.LOSS, names, torch.stack(pooled).sum(0), weights)

    def _write(self, breakdown: Breakdown, key: Callable[[str], str], trainer: Trainer) -> None:
        for name, (columns, rows) in breakdown.tables.items():
            writer_for(trainer).table(key(name), columns, rows)
        self._undrawn |= {key(name): draw for name, draw in breakdown.pictures.items()}
        if trainer.state.fn != "fit":
            self.draw(trainer)

    def draw(self, trainer: Trainer) -> None:
        """Draw the latest pictures. That is slow, so a fit does it once, at its end."""
        undrawn, self._undrawn = self._undrawn, {}
        if trainer.loggers and trainer.is_global_zero:
            step = max(current_step(trainer) - (trainer.state.fn == "fit"), 0)
            for name, draw in undrawn.items():
                writer_for(trainer).image(name, draw(), step=step)
