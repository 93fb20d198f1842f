"""The default optimizer and schedule, and a plateau scheduler that follows validation."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn import Parameter
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_ext._core import InputError, check_choice, logged_keys
from lightning_ext._lightning import batch_index, callbacks_of

_DEFAULT_RATE = 1e-3
_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.1, 200

# Lightning steps a plateau scheduler by epochs or batches, whether or not validation has run. With
# this frequency it only saves and restores it, and `step_on_plateau` does the stepping.
_NEVER = sys.maxsize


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
        # It adds frozen parameters itself, at their own rate, when it thaws them.
        groups = [g | {"params": [p for p in g["params"] if p.requires_grad]} for g in groups]
    if factory is not None:
        return _from_factory(factory, groups, learning_rate)

    parameters = [p for group in groups for p in group["params"]]
    fused = all(
        type(p) is Parameter and p.is_floating_point() and p.device.type in ("cpu", "cuda")
        for p in parameters
    )
    # Fused, it would hide the unscaled gradients from callbacks, and Lightning would not clip.
    if trainer is not None and "mixed" in trainer.precision:
        fused = fused and trainer.precision == "bf16-mixed" and not trainer.gradient_clip_val
    eps = 1e-4 if any(p.dtype == torch.float16 for p in parameters) else 1e-8  # which fp16 loses
    return AdamW(groups, lr=_or_default(learning_rate), eps=eps, fused=fused or None)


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
        members = set(special["params"])
        for group in list(optimizer.param_groups):
            moved = [p for p in group["params"] if p in members]
            group["params"] = [p for p in group["params"] if p not in members]
            optimizer.add_param_group(group | special | {"params": moved})
    return optimizer


def table_group(
    tables: list[Parameter], learning_rate: float | None, trainer: Trainer | None
) -> dict[str, Any]:
    """Return AdamW's settings for tables that have a row for each token.

    Adam gives a row that one example uses as large a step as a common one's, so it learns that
    example by heart. With a large epsilon and rate, a rare row's step follows its gradient's size.
    """
    steps = max(trainer.estimated_stepping_batches if trainer else 0, 1)
    return {
        "params": tables,
        "lr": 100 * _or_default(learning_rate),
        "eps": 5e-3,
        "weight_decay": min(0.01, 14 / steps),  # so that a longer run forgets no more in all
    }


def warm_up_and_decay(optimizer: Optimizer, trainer: Trainer) -> LRScheduler:
    """Rise for a tenth of the run or 200 steps, then fall in a line to zero at its end, if any."""
    steps = trainer.estimated_stepping_batches
    warm_up = min(_WARM_UP_SHARE * steps, _MAX_WARM_UP_STEPS) if steps > 0 else _MAX_WARM_UP_STEPS
    # A partial leaves nothing in the checkpoint, so a resumed run follows its own length.
    return LambdaLR(optimizer, partial(_rate, trainer, max(warm_up, 1)))


def _rate(trainer: Trainer, warm_up: float, step: int) -> float:
    # The share of the run that is done goes by epochs, whose steps may change in number.
    done = 0.0
    if step and trainer.max_epochs and trainer.max_epochs > 0:
        batches = (batch_index(trainer) + 1) / trainer.num_training_batches
        done = (trainer.current_epoch + batches) / trainer.max_epochs
    if step and trainer.max_steps > 0:
        done = max(done, trainer.global_step / trainer.max_steps)
    return max(0.0, min((step + 1) / warm_up, 1 - done))


def scheduler_config(scheduler: LRScheduler, interval: str) -> dict[str, Any]:
    """Return the ``lr_scheduler`` entry for ``configure_optimizers``."""
    if not isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "interval": interval}
    monitor = getattr(scheduler, "monitor", logged_keys.VAL_LOSS)  # LightningCLI's names its own
    if monitor == logged_keys.VAL_LOSS and scheduler.mode != "min":
        raise InputError("ReduceLROnPlateau follows val/loss, so its mode must be 'min'.")
    return {"scheduler": scheduler, "monitor": monitor, "frequency": _NEVER}


def check_plateau_has_validation(trainer: Trainer) -> None:
    """Refuse a plateau scheduler that would never be stepped."""
    if any(config.frequency == _NEVER for config in trainer.lr_scheduler_configs) and (
        not trainer.enable_validation or trainer.val_dataloaders in ([], ())
    ):
        raise InputError(
            "ReduceLROnPlateau follows val/loss, but this run has no validation data. "
            "Give the Trainer a validation loader, or choose another lr_scheduler."
        )


def step_on_plateau(trainer: Trainer) -> None:
    """Show the plateau scheduler, if there is one, the validation run that has just ended."""
    for config in trainer.lr_scheduler_configs:
        if config.frequency == _NEVER:
            score = trainer.callback_metrics.get(str(config.monitor))
            if score is None:
                raise InputError(
                    f"ReduceLROnPlateau follows {config.monitor}, but the run logs only "
                    f"{', '.join(trainer.callback_metrics) or 'nothing'}. If validation_step is "
                    "your own, self.log it there."
                )
            # An own validation_step may log each rank's own score, and their rates must not part.
            score = trainer.strategy.reduce(score.to(trainer.strategy.root_device, copy=True))
            if not score.isnan():
                trainer.lightning_module.lr_scheduler_step(config.scheduler, score)
