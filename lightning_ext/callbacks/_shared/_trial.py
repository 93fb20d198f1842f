"""A copy of a module under a Trainer of our own, which logs nothing and saves nothing."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_ext._core import (
    InputError,
    is_compiled_function,
    registries,
    set_registries,
    uncompiled,
)
from lightning_ext._lightning import LambdaCallback, in_namespace_of, with_twins

LossFunction = Callable[[Any, Any], Tensor]
_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def fit_copy(
    module: nn.Module,
    batch: Any,
    loss_fn: LossFunction | None,
    steps: int,
    callbacks: list[Callback],
    precision: Any = None,
) -> None:
    """Train a copy on one batch. The module, the batch and the random state stay as they were."""

    def count(trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer.should_stop |= batch_idx + 1 >= steps  # a module may never reach max_steps

    with isolate_rng(), torch.inference_mode(False), torch.enable_grad():
        model = _trainable_copy(module, loss_fn)
        with _quiet():
            trainer = _trainer(
                model, [*callbacks, LambdaCallback(on_train_batch_end=count)], precision
            )
            trainer.fit(model, _Repeat(batch))  # an endless epoch, so no scheduler wants a score


def attached_copy(module: nn.Module, precision: str) -> Trainer:
    """Return the Trainer of a copy that is about to take its first step."""
    ready: list[tuple[Trainer, torch.device]] = []

    def stop(trainer: Trainer, module: LightningModule) -> None:
        ready.append((trainer, module.device))
        trainer.should_stop = True

    fit_copy(module, 0, None, 0, [LambdaCallback(on_train_start=stop)], precision)
    [(trainer, device)] = ready
    trainer.lightning_module.to(device).train()  # the Trainer has left it on the CPU
    return trainer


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
        model: Any = copy.deepcopy(module)
    except Exception as error:
        raise InputError(
            f"This works on a copy, but {type(module).__name__} cannot be copied ({error}). Pass a "
            "fresh one, or train it with the callback."
        ) from error
    for name in _STEPS:  # a compiled LightningModule's are bound to the original
        if is_compiled_function(vars(model).get(name)):
            delattr(model, name)
    for part in model.modules():
        if isinstance(part, nn.RNNBase):  # cuDNN refuses the backward pass in evaluation mode
            part.train()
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


def _trainer(model: LightningModule, callbacks: list[Callback], precision: Any) -> Trainer:
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    return in_namespace_of(model, Trainer)(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=in_namespace_of(model, LightningEnvironment)(),  # not a cluster's, even on one
        callbacks=callbacks,
        precision=precision,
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
