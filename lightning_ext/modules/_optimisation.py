"""The default optimizer and schedule, and a plateau scheduler that follows validation."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor
from torch.nn import Parameter
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_ext._core import InputError
from lightning_ext._lightning import batch_index, callbacks_of

_DEFAULT_RATE = 1e-3
_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.1, 200

# Lightning steps a plateau scheduler by epochs or batches, whether or not validation has run. With
# this frequency it only saves and restores it, and `step_on_plateau` does the stepping.
_NEVER = sys.maxsize


def make_optimizer(
    factory: Callable[[Any], Optimizer] | None,
    groups: list[dict[str, Any]],
    learning_rate: float | None,
    trainer: Trainer | None,
) -> Optimizer:
    """Return the user's optimizer, or else AdamW, fused where that changes nothing else."""
    if learning_rate is not None:
        groups = [{"lr": learning_rate} | group for group in groups]
    if trainer and any(isinstance(c, BaseFinetuning) for c in callbacks_of(trainer)):
        # It adds frozen parameters itself, at their own rate, when it thaws them.
        groups = [g | {"params": [p for p in g["params"] if p.requires_grad]} for g in groups]
    if factory is not None:
        return factory(groups)

    parameters = [p for group in groups for p in group["params"]]
    fused = all(
        type(p) is Parameter and p.is_floating_point() and p.device.type in ("cpu", "cuda")
        for p in parameters
    )
    # Fused, it would hide the unscaled gradients from callbacks, and Lightning would not clip.
    if trainer is not None and "mixed" in trainer.precision:
        fused = fused and trainer.precision == "bf16-mixed" and not trainer.gradient_clip_val
    eps = 1e-4 if any(p.dtype == torch.float16 for p in parameters) else 1e-8  # which fp16 loses
    return AdamW(groups, lr=learning_rate or _DEFAULT_RATE, eps=eps, fused=fused or None)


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
        "lr": 100 * (learning_rate or _DEFAULT_RATE),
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
    monitor = getattr(scheduler, "monitor", "val/loss")  # LightningCLI's subclass names its own
    if monitor == "val/loss" and scheduler.mode != "min":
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


def step_on_plateau(trainer: Trainer, scores: Mapping[str, Tensor]) -> None:
    """Show the plateau scheduler, if there is one, the validation run that has just ended."""
    for config in trainer.lr_scheduler_configs:
        if config.frequency == _NEVER:
            score = {**trainer.callback_metrics, **scores}.get(str(config.monitor))
            if score is None:
                raise InputError(
                    f"ReduceLROnPlateau follows {config.monitor}, but validation logs "
                    f"{', '.join(scores)}."
                )
            if not score.isnan():
                trainer.lightning_module.lr_scheduler_step(config.scheduler, score)
