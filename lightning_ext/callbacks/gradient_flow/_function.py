"""The same check for a unit test: a module and a batch in, findings out."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_ext._core import (
    InputError,
    check_count,
    is_compiled_function,
    registries,
    set_registries,
    uncompiled,
)
from lightning_ext._diagnosis import FEW_STEPS, Finding
from lightning_ext._lightning import Callback, in_namespace_of, with_twins
from lightning_ext.callbacks.gradient_flow._callback import GradientFlowCheck

LossFunction = Callable[[Any, Any], Tensor]
_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def check_gradient_flow(
    module: nn.Module,
    batch: Any,
    *,
    loss_fn: LossFunction | None = None,
    steps: int = 8,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
) -> list[Finding]:
    """Train a copy of ``module`` briefly on one batch, and return what keeps it from learning.

    The module, the batch and the random state are left as they were, and nothing is logged.

    Args:
        module: A LightningModule, with its own ``training_step`` and optimizers, or any
            ``nn.Module`` together with ``loss_fn``.
        batch: What ``training_step`` or ``loss_fn`` takes. It should use every branch of the model.
        loss_fn: ``loss_fn(module, batch)`` returns the loss, which Adam then trains on.
        steps: At least 5, since a zero-initialised layer hides gradients at first.
        include: Shell-style patterns for the parameters, or modules, to report on. All by default.
        exclude: Patterns for those that are meant to be idle.

    Example:
        >>> def loss_fn(model, x):
        ...     return model[1](model[0](x).detach()).square().mean()
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        >>> [finding] = check_gradient_flow(model, torch.ones(4, 2), loss_fn=loss_fn)
        >>> finding.kind, finding.parameters, finding.operation
        ('no_gradient', ['0.weight', '0.bias'], 'detach')
    """
    steps = check_count("steps", steps, minimum=FEW_STEPS)
    check = GradientFlowCheck(first_n_steps=steps, include=include, exclude=exclude)
    with isolate_rng(), torch.inference_mode(False), torch.enable_grad():
        model = _trainable_copy(module, loss_fn)
        driver = _Driver(steps)
        try:
            with _quiet():
                # The epoch never ends, so no scheduler asks for a validation metric.
                _trainer(model, [check, driver]).fit(model, _Repeat(batch))
        except RuntimeError as error:
            if not (check.findings and "does not require grad" in str(error)):
                raise
    if not check.findings and not driver.saw_loss:
        warnings.warn(
            "check_gradient_flow had nothing to check: the loss was zero, NaN or missing on every "
            "step. Pass a batch with targets that count.",
            stacklevel=2,
        )
    return check.findings


def _trainable_copy(module: nn.Module, loss_fn: LossFunction | None) -> LightningModule:
    if not isinstance(module, nn.Module):
        raise InputError(f"module is a {type(module).__name__}, but must be an nn.Module.")
    module = uncompiled(module)
    if loss_fn is None and not isinstance(module, with_twins(LightningModule)):
        raise InputError(
            f"{type(module).__name__} is not a LightningModule, so it has no training_step. Pass "
            "loss_fn=lambda module, batch: ..., which returns the loss."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()) and loss_fn:
        raise InputError(f"{type(module).__name__} has no trainable parameter to check.")
    try:
        model = copy.deepcopy(module)
    except Exception as error:
        raise InputError(
            f"check_gradient_flow works on a copy, but {type(module).__name__} cannot be copied "
            f"({error}). Pass a fresh one, or train it with the GradientFlowCheck callback."
        ) from error
    for name in _STEPS:  # a compiled LightningModule's are bound to the original
        if is_compiled_function(vars(model).get(name)):
            delattr(model, name)
    if loss_fn is not None:
        return _WithLoss(model, loss_fn)
    vars(model)["configure_callbacks"] = list  # its own could write checkpoints
    return cast(LightningModule, model)


class _WithLoss(LightningModule):
    """Trains a plain module, whose parts it shows as its own so that they keep their names."""

    def __init__(self, inner: nn.Module, loss_fn: LossFunction) -> None:
        super().__init__()
        plain = {name: v for name, v in vars(inner).items() if isinstance(v, list | tuple | dict)}
        vars(self).update({name: v for name, v in plain.items() if name not in vars(self)})
        set_registries(self, *registries(inner))
        self._loss: Callable[[Any], Tensor] = lambda batch: loss_fn(inner, batch)

    def training_step(self, batch: Any) -> Tensor:
        return self._loss(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class _Repeat:
    """A fresh copy of the batch for ever, since a step may change its batch in place."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield copy.deepcopy(self._batch)


class _Driver(Callback):
    """Ends the fit by batches, since a module that never steps would never reach ``max_steps``."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.saw_loss = False

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self.saw_loss |= bool((loss.detach().abs() > 0).any())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        trainer.should_stop = batch_idx + 1 >= self._steps


def _trainer(model: LightningModule, callbacks: list[Callback]) -> Trainer:
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    return in_namespace_of(model, Trainer)(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=in_namespace_of(model, LightningEnvironment)(),  # not a cluster's, even on one
        callbacks=callbacks,
        max_steps=1000,  # what a schedule sees as the length of the run
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the findings' warnings, and Lightning's remarks on a Trainer that is ours."""
    names = "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "GradientFlowCheck: include")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
