"""The default optimizer and schedule, and a plateau scheduler that follows validation."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import Parameter
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_ext._errors import InputError

_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.1, 200

# Lightning steps a plateau scheduler by epochs or batches, whether or not validation has run. With
# this frequency it only saves and restores it, and `step_on_plateau` does the stepping.
_NEVER = sys.maxsize


def default_optimizer(
    groups: list[dict[str, Any]], learning_rate: float, trainer: Trainer | None
) -> Optimizer:
    """Return AdamW, fused where that changes nothing else."""
    fused = all(
        type(p) is Parameter and p.is_floating_point() and p.device.type in ("cpu", "cuda")
        for group in groups
        for p in group["params"]
    )
    # Fused, it would hide the unscaled gradients from callbacks, and Lightning would not clip.
    if trainer is not None and "mixed" in trainer.precision:
        fused = fused and trainer.precision == "bf16-mixed" and not trainer.gradient_clip_val
    return AdamW(groups, lr=learning_rate, fused=fused or None)


def warm_up_and_decay(optimizer: Optimizer, trainer: Trainer) -> LRScheduler:
    """Rise for a tenth of the run or 200 steps, then fall in a line to zero at its end, if any."""
    steps = trainer.estimated_stepping_batches
    # A partial leaves nothing in the checkpoint, so a resumed run follows its own length.
    return LambdaLR(optimizer, partial(_rate, total=steps if steps > 0 else float("inf")))


def _rate(step: int, *, total: float) -> float:
    warm_up = max(1.0, min(_WARM_UP_SHARE * total, _MAX_WARM_UP_STEPS))
    return max(0.0, min((step + 1) / warm_up, 1 - step / total))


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
