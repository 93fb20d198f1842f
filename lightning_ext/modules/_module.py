"""The training, validation, test and prediction steps, and what a subclass overrides."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_ext._core import InputError, KnowsPadding, check_choice, overrides
from lightning_ext._lightning import (
    Window,
    attached_trainer,
    put_first,
    running_loaders,
    without_repeats,
)
from lightning_ext.losses import LOSS_TERMS_KEY, LossTerms, MaskedLossBase
from lightning_ext.modules._batches import (
    UnlabelledBatches,
    call_forward,
    check_standard,
    inputs_of,
    is_standard,
    lacks_targets,
)
from lightning_ext.modules._checkpoint import Restorable
from lightning_ext.modules._evaluation import Evaluation
from lightning_ext.modules._lifecycle import Bookkeeping
from lightning_ext.modules._metrics import Metrics, name_metrics
from lightning_ext.modules._optimizers import check_factories, make_optimizer, scheduler_config
from lightning_ext.modules._step_result import ONLY, ScoredTerms, as_result, scored
from lightning_ext.modules._tasks import Task

_eager: Callable[[Any], Any] = torch.compiler.disable  # bookkeeping that must not be compiled


class MaskedLossModule(Restorable, KnowsPadding):
    """Trains on a masked loss, with the same result for any accumulation and device count.

    A subclass writes ``forward``. Batches are ``(inputs, targets)`` or ``(inputs, targets, mask)``,
    and inputs that are a tuple or a list are unpacked into ``forward``. It logs ``train/loss``,
    ``train/loss_epoch``, ``val/loss`` and ``test/loss``.

    Args:
        loss: A masked loss, with the reduction ``"mean"`` or ``"sample_mean"``.
        metrics: torchmetrics for validation and test. They see the counted elements only.
        learning_rate: By default the optimizer's own, which for the default AdamW is 0.001.
        optimizer: Makes another optimizer from the parameters, as ``partial(SGD, lr=0.1)`` does.
        lr_scheduler: Makes a scheduler from the optimizer. ``ReduceLROnPlateau`` is stepped with
            ``val/loss`` after each validation run.
        lr_scheduler_interval: When any other scheduler is stepped.
        train_metrics: Also log the metrics over each training epoch, as ``train/<name>``. Every
            step then waits for the device.

    Example:
        >>> from lightning_ext.losses import MaskedMSELoss
        >>> class Forecaster(MaskedLossModule):
        ...     def __init__(self):
        ...         super().__init__(MaskedMSELoss())
        ...         self.net = torch.nn.Linear(8, 2)
        ...
        ...     def forward(self, x):
        ...         return self.net(x)
        >>> batch = torch.randn(1, 8), torch.tensor([[1.0, torch.nan]])
        >>> Forecaster().training_loss(batch).count
        tensor(1)
    """

    _task = Task()

    def __init__(
        self,
        loss: MaskedLossBase,
        *,
        metrics: Metrics | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
        train_metrics: bool = False,
    ) -> None:
        super().__init__()
        _check_loss(loss)
        check_factories(optimizer, lr_scheduler, lr_scheduler_interval)
        self.loss = loss
        self.learning_rate = self._first_rate = learning_rate
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        self._scheduler_interval = lr_scheduler_interval
        self._metrics = name_metrics(metrics)
        self._accumulation = Window()
        self._bookkeeping = Bookkeeping(train_metrics)
        self._unlabelled = UnlabelledBatches()

    def forward_batch(self, batch: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return ``(output, target, mask)``. Override it for batches of another form."""
        if lacks_targets(batch):  # an override has handed on a batch to predict on
            return call_forward(self, batch[0]), batch[1], batch[1]
        check_standard(batch)
        return call_forward(self, batch[0]), *self._task.targets(batch, self, self.loss)

    def objective_terms(self, output: Tensor, target: Tensor, mask: Tensor | None) -> LossTerms:
        """Return a batch's total and count. Training, validation and test all use it."""
        return self.loss.terms(output, target, mask)

    def training_loss(self, batch: Any) -> LossTerms:
        """Return a training batch's total and count. Validation and test do not use it."""
        return self._score_outputs(*self.forward_batch(batch))

    def regularizer(self) -> Tensor | None:
        """Return a penalty to add to each step's mean loss. The logged losses leave it out."""
        return None

    def padding_mask(self, batch: Any) -> Tensor | None:
        """Return the real positions, for activation histograms: a ``[batch, time]`` mask's."""
        mask = batch[2] if is_standard(batch) and len(batch) == 3 else None
        return mask.bool() if mask is not None and mask.ndim == 2 else None

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        outputs: dict[str, Any] = self._weigh_step(
            batch, self.training_loss(batch), self.regularizer()
        )
        return outputs

    @_eager
    def _weigh_step(self, batch: Any, terms: LossTerms, penalty: Tensor | None) -> dict[str, Any]:
        result = as_result(terms)
        loss = self._accumulation.loss(result[ONLY], penalty, self.trainer)
        self._bookkeeping.add_training_step(self, batch, result, loss, self._accumulation.sums)
        return {"loss": loss, LOSS_TERMS_KEY: terms.detach()}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    @_eager
    def _evaluate(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        loader = running_loaders(self.trainer)[dataloader_idx]
        output, target, mask = without_repeats(self.forward_batch(batch), loader, batch_idx)
        result = as_result(self._score_outputs(output, target, mask))
        self._bookkeeping.add_evaluation_step(self, batch, result, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return ``forward``'s output. The batch may be inputs alone, or ``(inputs, ...)``."""
        return self._predict(batch, batch_idx, dataloader_idx)

    @_eager
    def _predict(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        if overrides(self, MaskedLossModule, "forward_batch"):
            output = self._unlabelled.output(self, batch, first=batch_idx == 0)
        else:
            output = call_forward(self, inputs_of(batch, self.forward))
        if attached_trainer(self) is None or not self.trainer.predicting:
            return output
        return without_repeats(output, running_loaders(self.trainer)[dataloader_idx], batch_idx)

    def configure_optimizers(self) -> Any:
        groups, trainer = self._parameter_groups(), attached_trainer(self)
        optimizer = make_optimizer(self._make_optimizer, groups, self.learning_rate, trainer)
        if self._make_scheduler is None:
            return optimizer
        config = scheduler_config(self._make_scheduler(optimizer), self._scheduler_interval)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def _score_outputs(self, output: Tensor, target: Tensor, mask: Tensor | None) -> ScoredTerms:
        return scored(self.objective_terms(output, target, mask), output, target, mask)

    def _new_evaluation(self, name: str) -> Evaluation:
        return self._task.evaluation(self.loss, self._metrics, self.device, self._bookkeeping.warn)

    def _on_attach(self, trainer: Trainer) -> None:
        put_first(trainer, self._bookkeeping)

    def _before_move(self, batch: Any, device: torch.device) -> Any:
        """Check values while they are on the CPU: on an accelerator, nothing reads them."""
        try:
            self._check_batch(batch)
        except InputError as error:
            if not self._may_read_batches_otherwise():
                raise
            self._bookkeeping.warn(
                f"{error} {type(self).__name__} may read batches in its own way, so this one goes "
                f"on to {device.type}, where values are not checked.",
                topic="unchecked",
            )
        return batch

    def _check_batch(self, batch: Any) -> None:
        trainer = attached_trainer(self)
        if is_standard(batch) and not (trainer and trainer.predicting):
            self._task.check_targets(*self._task.targets(batch, self, self.loss), self.loss)

    def _may_read_batches_otherwise(self) -> bool:
        names = ("forward_batch", "objective_terms", "training_loss", "training_step")
        return overrides(self, MaskedLossModule, *names)

    def _changed_arguments(self) -> dict[str, Any]:
        tuned = self.learning_rate != self._first_rate
        return {"learning_rate": self.learning_rate} if tuned else {}

    def _run_state(self) -> dict[str, Any]:
        return self._bookkeeping.stored()

    def _restore_run_state(self, section: dict[str, Any]) -> None:
        self._bookkeeping.restore(section)


def _check_loss(loss: MaskedLossBase) -> None:
    if not isinstance(loss, MaskedLossBase):
        raise InputError(
            f"loss is {loss!r}, but must be a masked loss, such as MaskedMSELoss(), or "
            "MaskedLoss(fn) around an elementwise loss of your own."
        )
    check_choice("The loss's reduction", loss.reduction, ("mean", "sample_mean"))
    if overrides(loss, MaskedLossBase, "forward") and not overrides(loss, MaskedLossBase, "terms"):
        rank_zero_warn(
            f"{type(loss).__name__} overrides forward, but a module trains on the loss's terms, "
            "which do not call it. To change the formula, override elementwise."
        )
