"""The loop's bookkeeping, as a callback: a subclass's hooks can neither skip nor reorder it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_ext._core import logged_keys as keys
from lightning_ext._lightning import (
    batch_index,
    closes_window,
    current_step,
    gather_for,
    logging_period,
    remove_callbacks,
    running_loaders,
)
from lightning_ext.losses import at_least_float32
from lightning_ext.modules._evaluation import Breakdown, Evaluation
from lightning_ext.modules._optimizers import check_plateau_has_validation, step_on_plateau
from lightning_ext.modules._step_result import ONLY, StepResult, source_of
from lightning_ext.writers import writer_for

if TYPE_CHECKING:
    from lightning_ext.modules._module import MaskedLossModule

_ON_PROGRESS_BAR = (keys.VAL_LOSS, keys.key(keys.VAL, keys.ACCURACY))


class Bookkeeping(Callback):
    """Adds up what a module's steps give, logs it, and steps a plateau scheduler.

    The module owns it, and makes it the Trainer's first callback for the length of each run, so
    that all other hooks see current values. The steps never depend on its hooks, because the
    Tuner runs them without callbacks.

    Args:
        train_metrics: Whether the metrics are computed over each training epoch too.
    """

    def __init__(self, train_metrics: bool) -> None:
        self.train_metrics = train_metrics
        self._epoch_loss: Tensor | None = None  # [total, count] over all ranks
        self._training: Evaluation | None = None
        self._latest: tuple[int, int] | None = None  # the step and batch that were last added
        self._returned: Tensor | None = None  # what the module's step gave Lightning for that
        self._check_returned = False
        self._by_loader: dict[int, Evaluation] = {}
        self._validation_scores: dict[str, float] = {}
        self._undrawn: dict[str, Callable[[], Any]] = {}
        self._seen: set[str] = set()
        self._warned: set[str] = set()

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warn once for each topic, which by default is the message itself."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            rank_zero_warn(message)

    def stored(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        return {"epoch_loss": self._epoch_loss, "validation_scores": self._validation_scores}

    def restore(self, stored: dict[str, Any]) -> None:
        """Undo `stored`. A checkpoint of a plain LightningModule has neither entry."""
        self._epoch_loss = stored.get("epoch_loss")
        self._validation_scores = stored.get("validation_scores", {})

    # Training

    def add_training_step(
        self, module: "MaskedLossModule", batch: Any, result: StepResult, loss: Tensor, sums: Tensor
    ) -> None:
        """Take a micro-batch, the ``loss`` for its backward pass, and its window's ``sums``."""
        trainer, terms = module.trainer, result[ONLY]
        step, self._returned = current_step(trainer), loss.detach()
        if self._latest == (step, batch_index(trainer)):
            return  # LBFGS evaluates a step several times
        self._latest = step, batch_index(trainer)
        if batch_index(trainer) == 0:
            self._epoch_loss = self._training = None
        if source_of(terms) is None:
            self._note_own_training_loss(module)
        elif self.train_metrics:
            self._training = self._training or module._new_evaluation(ONLY)
            self._training.add_metrics(None, terms)
        if not closes_window(trainer):
            return

        earlier = self._epoch_loss
        self._epoch_loss = sums if earlier is None else earlier.to(sums.device) + sums
        # Not self.log: it is slower, and would write a stale loss for a step with nothing to count.
        mean = trainer.callback_metrics[keys.TRAIN_LOSS] = sums[0] / sums[1]
        if (period := logging_period(trainer)) and (step + 1) % period == 0 and sums[1]:
            writer_for(trainer).scalar(keys.TRAIN_LOSS, mean)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        check_plateau_has_validation(trainer)
        self._training = self._latest = self._returned = None
        self._check_returned = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        returned, self._returned, self._latest = self._returned, None, None
        size = trainer.accumulate_grad_batches
        if not self._check_returned or size * trainer.world_size == 1:
            return
        self._check_returned = False
        got = outputs.get("loss") if isinstance(outputs, dict) else None  # after Lightning's / size
        if returned is None or (got is not None and not _same(got * size, returned)):
            self.warn(
                f"{type(pl_module).__name__}.training_step returns a loss of its own, so training "
                "is not exact over accumulation steps and devices. Override objective_terms, "
                "training_loss or regularizer instead."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        sums, self._epoch_loss = self._epoch_loss, None
        evaluation, self._training = self._training, None
        if sums is None or not sums[1]:
            return
        scores = {keys.EPOCH_LOSS: sums[0] / sums[1]}
        if evaluation is not None:
            scores |= evaluation.scores(gather_for(trainer))
        _log(pl_module, {keys.key(keys.TRAIN, name): score for name, score in scores.items()})

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._draw(trainer)

    def _note_own_training_loss(self, module: "MaskedLossModule") -> None:
        self._seen.add("own training loss")
        self._warn_of_two_objectives(module)
        if self.train_metrics:
            self.warn(
                f"train_metrics logs nothing: {type(module).__name__}.training_loss does not give "
                "the outputs. Override objective_terms instead."
            )

    def _warn_of_two_objectives(self, module: "MaskedLossModule") -> None:
        if self._seen == {"own training loss", "evaluation"}:
            self.warn(
                f"{type(module).__name__}.training_loss computes a loss of its own, but val/loss "
                f"and test/loss do not use it: they score {type(module.loss).__name__}. To train "
                "and evaluate on one objective, override objective_terms instead."
            )

    # Validation and test

    def add_evaluation_step(
        self, module: "MaskedLossModule", batch: Any, result: StepResult, index: int, loader: int
    ) -> None:
        """Take the batch at ``index`` of the loader whose ``dataloader_idx`` is ``loader``."""
        if index == 0 or loader not in self._by_loader:
            self._by_loader[loader] = module._new_evaluation(ONLY)
            self._seen.add("evaluation")
            self._warn_of_two_objectives(module)
        self._by_loader[loader].add(batch, result[ONLY])

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._by_loader = {}

    on_test_start = on_validation_start

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        scores = self._finish(keys.VAL, pl_module)
        if scores and _is_fitting(trainer):
            self._validation_scores = {name: float(score) for name, score in scores.items()}

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if _is_fitting(trainer):  # by now, whatever the module's own hooks log is known
            step_on_plateau(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._finish(keys.TEST, pl_module)

    def _finish(self, stage: str, module: "MaskedLossModule") -> dict[str, Tensor]:
        """Combine the ranks, then log and return the scores. An own step may have left none."""
        evaluations, self._by_loader, trainer = self._by_loader, {}, module.trainer
        if not trainer.strategy.reduce_boolean_decision(bool(evaluations), all=False):
            return {}
        num_loaders, gather = len(running_loaders(trainer)), gather_for(trainer)
        scores: dict[str, Tensor] = {}
        losses = []
        for index in range(num_loaders):
            evaluation = evaluations.get(index) or module._new_evaluation(ONLY)
            loader = index if num_loaders > 1 else None
            losses.append(terms := evaluation.loss_terms(gather))
            own = {keys.LOSS: terms.total / terms.count}
            if terms.count:
                own |= evaluation.scores(gather)
            scores |= {keys.key(stage, name, loader): score for name, score in own.items()}
            if trainer.sanity_checking:
                continue
            if terms.count:
                self._write(evaluation.breakdown(gather), stage, loader, trainer)
            else:
                name = keys.key(stage, keys.LOSS, loader)
                rank_zero_warn(f"{name} is NaN, because every target is masked.")
        pooled = sum(losses[1:], losses[0])
        scores[keys.key(stage, keys.LOSS)] = pooled.total / pooled.count
        _log(module, scores)
        return scores

    def _write(self, shown: Breakdown, stage: str, loader: int | None, trainer: Trainer) -> None:
        for name, (columns, rows) in shown.tables.items():
            writer_for(trainer).table(keys.key(stage, name, loader), columns, rows)
        self._undrawn |= {keys.key(stage, name, loader): d for name, d in shown.pictures.items()}
        if trainer.state.fn != "fit":
            self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        """Draw the latest pictures. That is slow, so a fit does it once, at its end."""
        undrawn, self._undrawn = self._undrawn, {}
        if trainer.loggers and trainer.is_global_zero:
            step = max(current_step(trainer) - (trainer.state.fn == "fit"), 0)
            for name, draw in undrawn.items():
                writer_for(trainer).image(name, draw(), step=step)

    # The run as a whole

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        pl_module._write_section(checkpoint)  # early, for other hooks to read and to add to

    def teardown(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        remove_callbacks(trainer, Bookkeeping)

    on_exception = teardown


def _is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _same(first: Tensor, second: Tensor) -> bool:
    return first.allclose(second.to(first), rtol=1e-5, atol=0, equal_nan=True)


def _log(module: "MaskedLossModule", scores: dict[str, Tensor]) -> None:
    for name, score in scores.items():
        value = score.to(at_least_float32(module.dtype)).to(module.device)  # type: ignore[arg-type]
        # All ranks hold the same value already, but without sync_dist Lightning warns.
        shown = name in _ON_PROGRESS_BAR
        module.log(name, value, prog_bar=shown, sync_dist=True, add_dataloader_idx=False)
