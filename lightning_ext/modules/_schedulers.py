"""The default schedule, schedulers that need the run's length, and one that follows validation."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lightning_ext._core import InputError, logged_keys
from lightning_ext._lightning import batch_index, callbacks_of

# Not tuned: a tenth is the usual share, and the cap keeps a long run from starting slowly.
_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.1, 200

# Lightning steps a plateau scheduler by epochs or batches, whether or not validation has run. With
# this frequency it only saves and restores it, and `step_on_plateau` does the stepping.
_NEVER = sys.maxsize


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
        size, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        steps = math.ceil(batches / size) if batches < math.inf else batches
        done = (
            trainer.current_epoch + (batch_index(trainer) // size + 1) / steps
        ) / trainer.max_epochs
    if step and trainer.max_steps > 0:
        done = max(done, trainer.global_step / trainer.max_steps)
    return max(0.0, min((step + 1) / warm_up, 1 - done))


def scheduler_config(
    factory: Callable[..., LRScheduler],
    optimizer: Optimizer,
    interval: str,
    trainer: Trainer | None,
) -> dict[str, Any]:
    """Make the scheduler, and return the ``lr_scheduler`` entry for ``configure_optimizers``."""
    if (name := _missing_length(factory)) is None:
        scheduler = factory(optimizer)
    else:
        scheduler, interval = factory(optimizer, **{name: _total_steps(name, trainer)}), "step"
    if not isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "interval": interval}
    monitor = getattr(scheduler, "monitor", logged_keys.VAL_LOSS)  # LightningCLI's names its own
    if monitor == logged_keys.VAL_LOSS and scheduler.mode != "min":
        raise InputError("ReduceLROnPlateau follows val/loss, so its mode must be 'min'.")
    return {"scheduler": scheduler, "monitor": monitor, "frequency": _NEVER}


def _missing_length(factory: Any) -> str | None:
    """Return the argument for the run's number of steps, if the factory has one that is not set."""
    maker, given = factory, set()
    if isinstance(factory, partial):  # LightningCLI's has the class among its arguments
        maker = next((c for c in (factory.func, *factory.args) if isinstance(c, type)), factory)
        given = {name for name, value in factory.keywords.items() if value is not None}
    try:
        parameters = inspect.signature(maker).parameters
    except ValueError:
        return None
    is_class = isinstance(maker, type)
    if "steps_per_epoch" in given:  # OneCycleLR's other way
        return None
    for name in parameters.keys() & {"total_steps", "T_max", "num_training_steps"}:
        default = parameters[name].default  # a function may well do without what is optional
        if name not in given and (
            default is inspect.Parameter.empty or (default is None and is_class)
        ):
            return name
    return None


def _total_steps(name: str, trainer: Trainer | None) -> int:
    steps = trainer.estimated_stepping_batches if trainer else 0
    if trainer is None or not 0 < steps < math.inf:
        raise InputError(
            f"lr_scheduler needs {name}, but the run's length is not known. Give the Trainer "
            f"max_steps, or give the scheduler {name}."
        )
    batches, epochs = trainer.num_training_batches, trainer.max_epochs or 0
    for callback in callbacks_of(trainer):  # Lightning's estimate overlooks this one
        if (
            isinstance(callback, GradientAccumulationScheduler)
            and epochs > 0
            and batches < math.inf
        ):
            sizes = map(callback.get_accumulate_grad_batches, range(epochs))
            steps = min(steps, sum(math.ceil(batches / size) for size in sizes))
    return int(steps)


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
            logged = {**trainer.callback_metrics, **scores}
            score = logged.get(str(config.monitor))
            if score is None:
                raise InputError(
                    f"ReduceLROnPlateau follows {config.monitor}, but the run logs only "
                    f"{', '.join(logged) or 'nothing'}. If validation_step is your own, self.log "
                    "it there."
                )
            # An own validation_step may log each rank's own score, and their rates must not part.
            if config.monitor not in scores:
                score = trainer.strategy.reduce(score.to(trainer.strategy.root_device, copy=True))
            if not score.isnan():
                trainer.lightning_module.lr_scheduler_step(config.scheduler, score)
