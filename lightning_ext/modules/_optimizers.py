"""The default optimizer, and parameter groups for it and for a user's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.nn import Parameter
from torch.optim import AdamW, Optimizer

from lightning_ext._core import InputError, check_choice, leave_unscaling_to_scaler
from lightning_ext._lightning import callbacks_of

_DEFAULT_RATE = 1e-3


def check_factories(optimizer: object, lr_scheduler: object, interval: str) -> None:
    """Refuse a module's arguments of these names, if they cannot make what they should."""
    check_choice("lr_scheduler_interval", interval, ("epoch", "step"))
    for name, factory in (("optimizer", optimizer), ("lr_scheduler", lr_scheduler)):
        if factory is not None and not callable(factory):
            raise InputError(f"{name} is {factory!r}, but must be a class or a partial of one.")


def make_optimizer(
    factory: Callable[[Any], Optimizer] | None,
    groups: list[dict[str, Any]],
    learning_rate: float | None,
    trainer: Trainer | None,
) -> Optimizer:
    """Return the user's optimizer, or else AdamW, fused where that changes nothing else.

    Args:
        factory: The module's ``optimizer`` argument.
        groups: The first holds the ordinary parameters. Any other has settings of its own.
        learning_rate: For the first group.
        trainer: The module's, if it has one.
    """
    if learning_rate is not None and not 0 <= learning_rate < math.inf:
        raise InputError(f"learning_rate is {learning_rate!r}, but must be at least 0.")
    if trainer and any(isinstance(c, BaseFinetuning) for c in callbacks_of(trainer)):
        # It adds frozen parameters itself, at their own rate, when it unfreezes them.
        groups = [g | {"params": [p for p in g["params"] if p.requires_grad]} for g in groups]
    if factory is not None:
        return _from_factory(factory, groups, learning_rate)

    parameters = [p for group in groups for p in group["params"]]
    fused = all(
        type(p) is Parameter and p.is_floating_point() and p.device.type in ("cpu", "cuda")
        for p in parameters
    )
    eps = 1e-4 if any(p.dtype == torch.float16 for p in parameters) else 1e-8  # which fp16 loses
    optimizer = AdamW(groups, lr=_or_default(learning_rate), eps=eps, fused=fused or None)
    # Otherwise callbacks would see scaled gradients, and Lightning would refuse to clip them.
    leave_unscaling_to_scaler(optimizer)
    return optimizer


def _or_default(learning_rate: float | None) -> float:
    return _DEFAULT_RATE if learning_rate is None else float(learning_rate)


def _from_factory(
    factory: Callable[[Any], Optimizer], groups: list[dict[str, Any]], learning_rate: float | None
) -> Optimizer:
    try:
        optimizer = factory([p for group in groups for p in group["params"]])
    except (TypeError, LookupError, AttributeError) as error:
        rate = {} if learning_rate is None else {"lr": learning_rate}
        try:
            optimizer = factory([rate | group for group in groups])
        except Exception:
            raise error from None
        rank_zero_warn(
            "optimizer failed on a list of parameters, so it was given parameter groups instead. "
            "To choose the groups yourself, override configure_optimizers."
        )
        return optimizer

    if learning_rate is not None:  # a group to which the factory gave a rate of its own keeps it
        usual = [g for g in optimizer.param_groups if g.get("lr") == optimizer.defaults.get("lr")]
        for group in usual or optimizer.param_groups:
            group["lr"] = float(learning_rate)
    for special in groups[1:]:
        _set_apart(optimizer, set(special["params"]), special, keep_empty=True)
    return optimizer


def spare_biases_and_norms(optimizer: Optimizer, model: nn.Module) -> None:
    """Turn weight decay off for biases, normalisation layers and all other vectors."""
    spared = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim < 2 or "bias" in name or isinstance(module, nn.LayerNorm | nn.RMSNorm)
    }
    if "weight_decay" in optimizer.defaults:
        _set_apart(optimizer, spared, {"weight_decay": 0.0})


def _set_apart(
    optimizer: Optimizer, members: set[Any], settings: dict[str, Any], *, keep_empty: bool = False
) -> None:
    """Move parameters to new groups, which are like their present ones but for ``settings``."""
    for group in list(optimizer.param_groups):
        moved = [p for p in group["params"] if p in members]
        if moved or keep_empty:  # a checkpoint resumes only with as many groups as it has
            group["params"] = [p for p in group["params"] if p not in members]
            optimizer.add_param_group(group | settings | {"params": moved})


def table_group(
    tables: list[Parameter], learning_rate: float | None, trainer: Trainer | None
) -> dict[str, Any]:
    """Return AdamW's settings for embedding matrices, which have a row for each token.

    Adam gives a row that one example uses as large a step as a common one's, so it overfits to
    that example. With a large epsilon and rate, a rare row's step follows its gradient's size.
    The values were chosen on validation folds of TREC's training file.
    """
    steps = max(trainer.estimated_stepping_batches if trainer else 0, 1)
    return {
        "params": tables,
        "lr": 100 * _or_default(learning_rate),
        "eps": 5e-3,
        "weight_decay": min(0.01, 14 / steps),  # so that a longer run forgets no more in all
    }
