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
from lightning_ext.writers import write_tables, writer_for

Evaluations = dict[str, Evaluation]
"""One loader's, by the name of the loss."""


def is_fitting(trainer: Trainer) -> bool:
    """Say whether a validation run is part of a fit, and not its sanity check."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class EvaluationLog:
    """Holds each loader's evaluations until the run ends.

    Attributes:
        by_loader: Those that are under way, by ``dataloader_idx``.
    """

    def __init__(self) -> None:
        self.by_loader: dict[int, Evaluations] = {}
        self._undrawn: dict[str, Callable[[], Any]] = {}
        self._unsent: dict[str, Any] = {}  # tables, for the loggers where they are costly
        self._runs = self._step = 0  # how many runs have ended, and the step of the latest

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
        self._runs += not trainer.sanity_checking
        self._step = current_step(trainer)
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
                if count and index == 0 and is_fitting(trainer):
                    evaluation.calibrate(gather)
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
        tables = {key(name): table for name, table in breakdown.tables.items()}
        write_tables(trainer, tables, self._step, costly=False)
        self._unsent |= tables
        self._undrawn |= {key(name): draw for name, draw in breakdown.pictures.items()}
        if trainer.state.fn != "fit":
            self.draw(trainer)
        elif self._runs.bit_count() == 1:  # ever more rarely, so that a killed fit has some too
            self._send_costly_tables(trainer)

    def _send_costly_tables(self, trainer: Trainer) -> None:
        unsent, self._unsent = self._unsent, {}
        write_tables(trainer, unsent, self._step, costly=True)

    def draw(self, trainer: Trainer) -> None:
        """Write the latest pictures and costly tables. That is slow, so a fit does it last."""
        self._send_costly_tables(trainer)
        undrawn, self._undrawn = self._undrawn, {}
        if trainer.loggers and trainer.is_global_zero:
            step = max(current_step(trainer) - (trainer.state.fn == "fit"), 0)
            for name, draw in undrawn.items():
                writer_for(trainer).image(name, draw(), step=step)
