"""The base that owns the training, validation and test steps."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor

from lightning_ext._core import InputError, KnowsPadding, check_choice
from lightning_ext._lightning import (
    Normaliser,
    SeesBatchesMove,
    attached_trainer,
    check_exactness,
    closes_window,
    running_loaders,
    without_repeats,
)
from lightning_ext.losses import LOSS_TERMS_KEY, LossTerms, MaskedLossBase
from lightning_ext.modules import _optimisation
from lightning_ext.modules._evaluation import Evaluation, Metrics, name_metrics
from lightning_ext.modules._evaluator import Evaluator
from lightning_ext.modules._restorable import SECTION, Restorable
from lightning_ext.modules._serialise import describe
from lightning_ext.modules._training_log import TrainingLog

# Hooks that people override without calling super(), because Lightning's own are empty.
_KEPT_HOOKS = (
    "on_load_checkpoint",
    "on_save_checkpoint",
    "on_test_epoch_end",
    "on_train_epoch_end",
    "on_train_end",
    "on_train_start",
    "on_validation_epoch_end",
)

_eager: Callable[[Any], Any] = torch.compiler.disable  # bookkeeping that must not be compiled


class MaskedLossModule(Restorable, SeesBatchesMove, KnowsPadding):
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
    """

    def __init__(
        self,
        loss: MaskedLossBase,
        *,
        metrics: Metrics | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
    ) -> None:
        super().__init__()
        if not isinstance(loss, MaskedLossBase):
            raise InputError(
                f"loss is {loss!r}, but must be a masked loss, such as MaskedMSELoss(), or "
                "MaskedLoss(fn) around an elementwise loss of your own."
            )
        check_choice("The loss's reduction", loss.reduction, ("mean", "sample_mean"))
        check_choice("lr_scheduler_interval", lr_scheduler_interval, ("epoch", "step"))
        for name, factory in (("optimizer", optimizer), ("lr_scheduler", lr_scheduler)):
            if factory is not None and not callable(factory):
                raise InputError(f"{name} is {factory!r}, but must be a class or a partial of one.")
        self.loss = loss
        self.learning_rate = self._first_rate = learning_rate
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        self._scheduler_interval = lr_scheduler_interval
        self._metrics = name_metrics(metrics)
        self._normaliser = Normaliser()
        self._training_log = TrainingLog()
        self._evaluator = Evaluator()
        self._validation_scores: dict[str, float] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Run our hook before a subclass's own. Each of ours can be run twice."""
        super().__init_subclass__(**kwargs)
        for name in _KEPT_HOOKS:
            owner = next(base for base in cls.__mro__ if name in vars(base))  # it may be a mixin
            if not _is_ours(owner) and (owner is cls or not issubclass(owner, MaskedLossModule)):
                setattr(cls, name, _after_ours(cls, name))

    def forward_batch(self, batch: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return ``(output, target, mask)``. Override it for batches of another form."""
        if not _is_standard(batch):
            size = f" of {len(batch)}" if isinstance(batch, (tuple, list)) else ""
            raise InputError(
                f"The batch is a {type(batch).__name__}{size}, but must be (inputs, targets) or "
                "(inputs, targets, mask). For another form, override forward_batch."
            )
        return self._call(batch[0]), *self._targets(batch)

    def training_loss(self, batch: Any) -> LossTerms:
        """Return a training batch's total and count. Override it to compute them yourself."""
        terms: LossTerms = self.loss.terms(*self.forward_batch(batch))
        return terms

    def regularizer(self) -> Tensor | None:
        """Return a penalty to add to each step's mean loss. The logged losses leave it out."""
        return None

    def padding_mask(self, batch: Any) -> Tensor | None:
        """Return the real positions, for activation histograms: a ``[batch, time]`` mask's."""
        mask = self._targets(batch)[1] if _is_standard(batch) else None
        return mask.bool() if mask is not None and mask.ndim == 2 else None

    def configure_optimizers(self) -> Any:
        optimizer = _optimisation.make_optimizer(
            self._make_optimizer,
            self._parameter_groups(),
            self.learning_rate,
            attached_trainer(self),
        )
        if self._make_scheduler is None:
            return optimizer
        scheduler = self._make_scheduler(optimizer)
        config = _optimisation.scheduler_config(scheduler, self._scheduler_interval)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_start(self) -> None:
        _optimisation.check_plateau_has_validation(self.trainer)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        outputs: dict[str, Any] = self._normalise(self.training_loss(batch), self.regularizer())
        return outputs

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return ``forward``'s output. The batch may be inputs alone, or ``(inputs, ...)``."""
        return self._predict(batch, batch_idx, dataloader_idx)

    def on_train_epoch_end(self) -> None:
        if (loss := self._training_log.end_epoch()) is not None:
            self.log("train/loss_epoch", loss, sync_dist=True)

    def on_train_end(self) -> None:
        self._evaluator.draw(self.trainer)

    def on_validation_epoch_end(self) -> None:
        scores = self._evaluator.finish("val", self, self._new_evaluation)
        if scores and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._validation_scores = {name: float(score) for name, score in scores.items()}
            _optimisation.step_on_plateau(self.trainer, scores)

    def on_test_epoch_end(self) -> None:
        self._evaluator.finish("test", self, self._new_evaluation)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "learning_rate" in self._stored_arguments and self.learning_rate != self._first_rate:
            self._stored_arguments["learning_rate"] = describe(self.learning_rate)  # by the Tuner
        super().on_save_checkpoint(checkpoint)
        checkpoint[SECTION]["epoch_loss"] = self._training_log.epoch
        checkpoint[SECTION]["validation_scores"] = self._validation_scores

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._training_log.epoch = checkpoint[SECTION]["epoch_loss"]
        self._validation_scores = checkpoint[SECTION]["validation_scores"]

    def _before_move(self, batch: Any, device: torch.device) -> Any:
        # Values are checked where they are used, but nothing reads them on a device.
        trainer = attached_trainer(self)
        has_targets = _is_standard(batch) and not (trainer and trainer.predicting)
        if has_targets and self._has_standard_batches():
            self._check_targets(*self._targets(batch))
        return batch

    def _call(self, inputs: Any) -> Any:
        return self(*inputs) if isinstance(inputs, (tuple, list)) else self(inputs)

    def _targets(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        return batch[1], batch[2] if len(batch) == 3 else None

    def _has_standard_batches(self) -> bool:
        return _is_ours(self.forward_batch) and _is_ours(self.training_loss)

    def _check_targets(self, target: Tensor, mask: Tensor | None) -> None:
        self.loss.check(target, mask)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    @_eager
    def _normalise(self, terms: LossTerms, penalty: Tensor | None) -> dict[str, Any]:
        if not isinstance(terms, LossTerms):
            raise InputError(
                f"training_loss returned a {type(terms).__name__}, but must return "
                "LossTerms(total, count), as self.loss.terms(output, target, mask) does."
            )
        trainer = self.trainer
        if trainer.fit_loop.epoch_loop.batch_idx == 0:  # accumulation may change each epoch
            check_exactness(trainer)
            self._training_log.epoch = None
        factor = self._normaliser.factor(terms, trainer)
        if closes_window(trainer):
            self._training_log.add_window(self._normaliser.window, trainer)
        # A penalty on each counted element adds up to one penalty, however they are spread.
        total = terms.total
        if penalty is not None:
            total = total + penalty.to(total.dtype) * terms.count
        return {"loss": total * factor, LOSS_TERMS_KEY: terms.detach()}

    @_eager
    def _predict(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        if type(self).forward_batch is not MaskedLossModule.forward_batch:
            output = self.forward_batch(batch)[0]
        else:
            output = self._call(batch[0] if isinstance(batch, (tuple, list)) else batch)
        if attached_trainer(self) is None or not self.trainer.predicting:
            return output
        return without_repeats(output, running_loaders(self.trainer)[dataloader_idx], batch_idx)

    @_eager
    def _evaluate(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        if batch_idx == 0 or dataloader_idx not in self._evaluator.by_loader:
            self._evaluator.by_loader[dataloader_idx] = self._new_evaluation()
        loader = running_loaders(self.trainer)[dataloader_idx]
        output, target, mask = without_repeats(self.forward_batch(batch), loader, batch_idx)
        evaluation = self._evaluator.by_loader[dataloader_idx]
        evaluation.add_loss(self.loss.terms(output, target, mask))
        if evaluation.metrics:
            evaluation.add(batch, output, target, self.loss.counted(output, target, mask))

    def _new_evaluation(self) -> Evaluation:
        return Evaluation(self._metrics, self.device, self.loss._predictions)


def _is_standard(batch: Any) -> bool:
    return (
        isinstance(batch, (tuple, list)) and len(batch) in (2, 3) and isinstance(batch[1], Tensor)
    )


def _is_ours(definition: object) -> bool:
    return definition.__module__.startswith("lightning_ext.")


def _after_ours(cls: type, name: str) -> Callable[..., None]:
    ours, own = getattr(next(filter(_is_ours, cls.__mro__)), name), getattr(cls, name)

    @wraps(own)
    def hook(self: Any, *args: Any, **kwargs: Any) -> None:
        ours(self, *args, **kwargs)
        own(self, *args, **kwargs)

    return hook
