"""A validation or test run over all of its loaders, and what it logs."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_ext._lightning import current_step, running_loaders
from lightning_ext.losses import at_least_float32
from lightning_ext.modules._evaluation import Evaluation, Report
from lightning_ext.writers import writer_for

_ON_PROGRESS_BAR = ("val/loss", "val/accuracy")


class Evaluator:
    """Holds each loader's `Evaluation` until the run ends.

    Attributes:
        by_loader: The evaluations that are under way, by ``dataloader_idx``.
    """

    def __init__(self) -> None:
        self.by_loader: dict[int, Evaluation] = {}
        self._undrawn: dict[str, Callable[[], Any]] = {}

    def finish(
        self, stage: str, module: LightningModule, empty: Callable[[], Evaluation]
    ) -> dict[str, Tensor]:
        """Combine the ranks, then log and return the scores. A second call does nothing.

        Args:
            stage: What the logged names start with.
            module: The model that was evaluated.
            empty: Makes an evaluation for a loader that gave this rank no batch.
        """
        evaluations, self.by_loader, trainer = self.by_loader, {}, module.trainer
        if not trainer.strategy.reduce_boolean_decision(bool(evaluations), all=False):
            return {}
        num_loaders, scores, losses = len(running_loaders(trainer)), {}, []
        for index in range(num_loaders):
            evaluation = evaluations.get(index) or empty()
            suffix = f"/dataloader_idx_{index}" if num_loaders > 1 else ""
            losses.append(terms := evaluation.loss_terms(trainer))
            scores[f"{stage}/loss{suffix}"] = terms.total / terms.count
            if terms.count:
                scores |= {f"{stage}/{k}{suffix}": v for k, v in evaluation.scores().items()}
            if trainer.sanity_checking:
                continue
            if terms.count:
                self._write(evaluation.report(trainer), f"{stage}/{{}}{suffix}", trainer)
            else:
                rank_zero_warn(f"{stage}/loss{suffix} is NaN, because every target is masked.")
        pooled = sum(losses[1:], losses[0])
        scores[f"{stage}/loss"] = pooled.total / pooled.count

        for name, score in scores.items():
            value = score.to(at_least_float32(module.dtype)).to(module.device)  # type: ignore[arg-type]
            # All ranks hold the same value already, but without sync_dist Lightning warns.
            shown = name in _ON_PROGRESS_BAR
            module.log(name, value, prog_bar=shown, sync_dist=True, add_dataloader_idx=False)
        return scores

    def draw(self, trainer: Trainer) -> None:
        """Draw the latest pictures. That is slow, so a fit does it once, at its end."""
        undrawn, self._undrawn = self._undrawn, {}
        if trainer.loggers and trainer.is_global_zero:
            step = max(current_step(trainer) - (trainer.state.fn == "fit"), 0)
            for name, draw in undrawn.items():
                writer_for(trainer).image(name, draw(), step=step)

    def _write(self, report: Report, pattern: str, trainer: Trainer) -> None:
        for name, (columns, rows) in report.tables.items():
            writer_for(trainer).table(pattern.format(name), columns, rows)
        self._undrawn |= {pattern.format(name): draw for name, draw in report.pictures.items()}
        if trainer.state.fn != "fit":
            self.draw(trainer)
