"""The training, validation, test and prediction steps, and what a subclass overrides."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor

from lightning_ext._compat.hooks import put_first
from lightning_ext._compat.lightning import attached_trainer, running_loaders
from lightning_ext._training.accumulation import Counter, TermsWindow
from lightning_ext._training.ranks import without_repeats
from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.devices import derived
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.masks import KnowsPadding
from lightning_ext._utils.state import in_rerun
from lightning_ext.losses import LossTerms, MaskedLossBase
from lightning_ext.modules._batches import (
    Parts,
    call_forward,
    inputs_of,
    other_form,
    predict_with,
    split,
)
from lightning_ext.modules._checkpoint import SECTION, Restorable
from lightning_ext.modules._counting import counter_for, num_elements
from lightning_ext.modules._lifecycle import Bookkeeping
from lightning_ext.modules._metrics import Metrics, metrics_by_loss
from lightning_ext.modules._objective import (
    ONLY,
    Losses,
    LossWeight,
    NamedLosses,
    Terms,
    add_weights,
    as_result,
    batch_objective,
    changed_weights,
    loss_names,
    named_terms,
    part_of,
    scored,
    weights_at,
)
from lightning_ext.modules._optimizers import (
    check_factories,
    make_optimizer,
    scheduler_config,
    spare_biases_and_norms,
)
from lightning_ext.modules._unlabelled import ABSENT, UnlabelledBatches, has_placeholders
from lightning_ext.modules.tasks._base import Task

_eager: Callable[[Any], Any] = torch.compiler.disable  # bookkeeping that must not be compiled


class MaskedLossModule(Restorable, KnowsPadding):
    """A LightningModule for masked losses, with exact steps under accumulation and on any devices.

    A subclass implements ``forward``. A batch is ``(inputs, targets)``,
    ``(inputs, targets, mask)`` or a dictionary with ``labels``. Inputs that are a tuple or a list
    are unpacked into ``forward``, and those of a dictionary are passed by name. It logs
    ``train/loss``, ``val/loss`` and ``test/loss``.

    Args:
        loss: A masked loss, with the reduction ``"mean"`` or ``"sample_mean"``. Or a dictionary
            of them, and then outputs, targets and masks are dictionaries with the same names.
            Leave it out if you override `objective_terms`.
        metrics: torchmetrics for validation and test, which see only the unmasked elements. With
            several losses, a dictionary from a loss's name to its metrics.
        learning_rate: By default the optimizer's own, which for the default AdamW is 0.001.
        optimizer: Creates the optimizer from the parameters, as ``partial(SGD, lr=0.1)`` does.
        lr_scheduler: Creates a scheduler from the optimizer. ``ReduceLROnPlateau`` is stepped with
            ``val/loss`` after each validation run.
        lr_scheduler_interval: When any other scheduler is stepped.
        train_metrics: Also log the metrics over each training epoch, as ``train/<name>``. That
            costs a host-device sync on every step.
        loss_weights: Each loss's weight by name, 1 by default: a number, ``"learned"``, a function
            of the optimizer step, or ``{step: weight}`` for a piecewise linear schedule.
        decay_biases_and_norms: Whether weight decay applies to biases and normalization layers.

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
        >>> Forecaster().training_loss(batch).count  # one target is known
        tensor(1)
    """

    loss: Any
    _task = Task()
    _takes_sequences = False

    def __init__(
        self,
        loss: Losses | None = None,
        *,
        metrics: Metrics | dict[str, Metrics] | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        lr_scheduler_interval: Literal["epoch", "step"] = "epoch",
        train_metrics: bool = False,
        loss_weights: dict[str, LossWeight] | None = None,
        decay_biases_and_norms: bool = True,
    ) -> None:
        super().__init__()
        if loss is None and not overrides(self, MaskedLossModule, "objective_terms"):
            raise InputError(
                f"{type(self).__name__} has no loss. Pass one, such as MaskedMSELoss(), or "
                "override objective_terms."
            )
        check_factories(optimizer, lr_scheduler, lr_scheduler_interval)
        self._loss_names = names = loss_names(loss, loss_weights)
        self.loss = NamedLosses(loss) if isinstance(loss, Mapping) else loss
        if ONLY not in names:
            self.loss_weights = add_weights(self, names, loss_weights or {})
            self._first_weights = dict(self.loss_weights)
        self.learning_rate = self._first_rate = learning_rate
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        self._scheduler_interval = lr_scheduler_interval
        self._decays_all = decay_biases_and_norms
        self._metrics = metrics_by_loss(metrics, names)
        self._accumulation = TermsWindow()
        self._bookkeeping = Bookkeeping(train_metrics)
        self._unlabelled = UnlabelledBatches()

    # What to override

    def forward_batch(self, batch: Any) -> tuple[Any, Any, Any]:
        """Return ``(output, target, mask)``. Override it for another batch format."""
        if has_placeholders(batch):  # an override has handed on a batch to predict on
            return self._call_forward(self._inputs_of(batch)), ABSENT, ABSENT
        parts = self._split(batch)
        return self._call_forward(parts.inputs), parts.target, parts.mask

    def objective_terms(self, output: Any, target: Any, mask: Any) -> Any:
        """Return a batch's `LossTerms`, or those of each loss by name. All stages use it."""
        if ONLY in self._loss_names:
            return self.loss.terms(output, target, mask)
        return named_terms(self.loss, output, target, mask)

    def training_loss(self, batch: Any) -> Any:
        """Return a training batch's terms, as `objective_terms` does. Only training uses it."""
        return self._score_outputs(*self.forward_batch(batch))

    def loss_counts(self, batch: Any) -> Any:
        """Return the count, or each loss's by name, that a training batch's terms will have.

        With gradient accumulation it gets the step's later batches in advance, on the CPU. Override
        it if you have several losses, and your own batch format or counts.
        """
        _, target, mask = self._split(batch)
        counts = {
            name: self._loss_named(name).count_targets(own, part_of(mask, name))
            for name in self._loss_names
            if (own := part_of(target, name)) is not None
        }
        return counts.get(ONLY, counts)

    def regularizer(self) -> Tensor | None:
        """Return a penalty to add to each step's mean loss. The logged losses exclude it."""
        return None

    def padding_mask(self, batch: Any) -> Tensor | None:
        """Return the ``[batch, time]`` mask of real positions, for activation histograms."""
        parts = split(batch, self._loss_names)
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else parts and parts.mask
        return derived(Tensor.bool, mask) if isinstance(mask, Tensor) and mask.ndim == 2 else None

    # The steps

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        outputs: dict[str, Any] = self._weigh_step(
            batch, self.training_loss(batch), self.regularizer()
        )
        return outputs

    @_eager
    def _weigh_step(self, batch: Any, given: Terms, penalty: Tensor | None) -> dict[str, Any]:
        """Return the loss that makes this micro-batch a part of one large batch."""
        trainer, names, window = self.trainer, self._loss_names, self._accumulation
        result, weights = as_result(given, names), weights_at(self, names, trainer.global_step)
        if in_rerun():
            return {"loss": batch_objective(result, names, weights, penalty)}
        like = next(iter(result.values())).total
        terms = [result.get(name) or LossTerms(like.new_zeros(()), 0) for name in names]  # type: ignore[arg-type]
        elements = [own.count for own in terms]
        if not overrides(self, MaskedLossModule, "objective_terms"):
            elements = list(map(num_elements, map(self._loss_named, names), terms))
        totals, divisors = window.add(terms, elements, self._counter_for(batch), trainer)

        if ONLY not in names:  # an offset on each unmasked element adds up to one on the mean
            weighed = zip(totals, terms, weights, strict=True)
            totals = [w.factor * total + w.offset * t.count.detach() for total, t, w in weighed]
        factors = window.factors(divisors, trainer)
        first, *others = (
            total * factor for total, factor in zip(totals, factors.unbind(), strict=True)
        )
        loss = sum(others, first)
        if penalty is not None:  # and so does a penalty
            share = sum(t.count.detach() for t in terms) * window.factors(divisors.sum(), trainer)
            loss = loss + penalty.to(loss.dtype) * share
        return self._bookkeeping.add_training_step(self, batch, result, weights, loss)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    @_eager
    def _evaluate(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        loader = running_loaders(self.trainer)[dataloader_idx]
        output, target, mask = without_repeats(self.forward_batch(batch), loader, batch_idx)
        result = as_result(self._score_outputs(output, target, mask), self._loss_names)
        self._bookkeeping.add_evaluation_step(self, batch, result, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return ``forward``'s output. The batch may be inputs alone, or ``(inputs, ...)``."""
        return self._predict(batch, batch_idx, dataloader_idx)

    @_eager
    def _predict(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        inputs = self._inputs_of(batch)
        if overrides(self, MaskedLossModule, "forward_batch"):
            output = self._unlabelled.output(self, batch, inputs, first=batch_idx == 0)
        else:
            output = predict_with(self._call_forward, inputs)
        if attached_trainer(self) is None or not self.trainer.predicting:
            return output
        return without_repeats(output, running_loaders(self.trainer)[dataloader_idx], batch_idx)

    def configure_optimizers(self) -> Any:
        groups, trainer = self._parameter_groups(), attached_trainer(self)
        optimizer = make_optimizer(self._make_optimizer, groups, self.learning_rate, trainer)
        if not self._decays_all:
            spare_biases_and_norms(optimizer, self)
        if self._make_scheduler is None:
            return optimizer
        config = scheduler_config(
            self._make_scheduler, optimizer, self._scheduler_interval, trainer
        )
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    # Reading a batch

    def _split(self, batch: Any) -> Parts:
        if (parts := split(batch, self._loss_names)) is None:
            raise other_form(batch)
        return self._task.prepare(parts, self.loss, lambda: self.padding_mask(batch))

    def _inputs_of(self, batch: Any) -> Any:
        return inputs_of(batch, self.forward, self._loss_names)

    def _call_forward(self, inputs: Any) -> Any:
        return call_forward(self, inputs, takes_sequences=self._takes_sequences)

    def _score_outputs(self, output: Any, target: Any, mask: Any) -> Terms:
        return scored(self.objective_terms(output, target, mask), output, target, mask)

    def _counter_for(self, batch: Any) -> Counter | None:
        if self.trainer.accumulate_grad_batches == 1:  # there are no later batches
            return None
        return counter_for(self, batch, own_counts=overrides(self, MaskedLossModule, "loss_counts"))

    def _loss_named(self, name: str) -> MaskedLossBase:
        if self.loss is None:  # the base counts what a mask keeps, which serves the metrics
            return MaskedLossBase()
        loss: MaskedLossBase = self.loss if name == ONLY else self.loss[name]
        return loss

    def _may_read_batches_otherwise(self) -> bool:
        names = ("forward_batch", "objective_terms", "training_loss", "training_step")
        return overrides(self, MaskedLossModule, *names)

    # What the Trainer and checkpoints ask

    def _current_task(self) -> Task:
        return self._task

    def _on_attach(self, trainer: Trainer) -> None:
        put_first(trainer, self._bookkeeping)

    def _on_detach(self) -> None:
        """Let go of what served one run alone."""

    def _before_save(self, checkpoint: dict[str, Any]) -> None:
        if SECTION not in checkpoint and checkpoint.get("optimizer_states"):
            self._bookkeeping.resumption.save(checkpoint, self._accumulation, self.trainer)
        super()._before_save(checkpoint)

    def _changed_arguments(self) -> dict[str, Any]:
        tuned = self.learning_rate != self._first_rate
        return {"learning_rate": self.learning_rate} if tuned else {}

    def _run_state(self) -> dict[str, Any]:
        if ONLY in self._loss_names:
            return self._bookkeeping.stored()
        changed = changed_weights(self.loss_weights, self._first_weights)
        return self._bookkeeping.stored() | {"loss_weights": changed}

    def _restore_run_state(self, section: dict[str, Any]) -> None:
        self._bookkeeping.restore(section, len(self._loss_names))
        for name in section.get("loss_weights", {}).keys() & set(self._loss_names):
            self.loss_weights[name] = section["loss_weights"][name]
