"""The only file that reads Lightning's private names, and those that it leaves undeclared."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer


def current_step(trainer: Trainer) -> int:
    """Return the loggers' x-axis: the number of accumulation windows finished so far."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def closes_window(trainer: Trainer) -> bool:
    """Say whether the optimizer steps after the training batch that is now running."""
    return not trainer.fit_loop._should_accumulate()


def is_trial(trainer: Trainer) -> bool:
    """Say whether this is a ``fast_dev_run``."""
    return bool(vars(trainer)["fast_dev_run"])  # type checkers do not see the attribute


def logging_period(trainer: Trainer) -> int:
    """Return how many steps lie between Lightning's writes, or 0 if it makes none."""
    return 1 if is_trial(trainer) else int(vars(trainer)["log_every_n_steps"])


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's callbacks, in the order in which it calls them."""
    return list(vars(trainer)["callbacks"])


def ends_epoch(trainer: Trainer) -> bool:
    """Say whether the running batch is in the epoch's last accumulation window.

    A loader of unknown length tells only at its very last batch.
    """
    size = trainer.accumulate_grad_batches
    window_end = (trainer.fit_loop.epoch_loop.batch_idx // size + 1) * size
    return window_end >= trainer.num_training_batches or trainer.is_last_batch


def step_values(trainer: Trainer) -> dict[str, Tensor]:
    """Return what ``self.log`` holds for the training step. Each call of it makes a new tensor.

    ``callback_metrics`` cannot tell a new value from an old one, and reads on the host whatever
    is meant for the progress bar.
    """
    values = {}
    for result in trainer.fit_loop.epoch_loop._results.values():
        if result.meta.on_step and not result.has_reset and result._forward_cache is not None:
            values[result.meta.name] = values[result.meta.forked_name(True)] = result._forward_cache
    return values


def pending_logs(trainer: Trainer) -> dict[str, Tensor]:
    """Return what Lightning sends to the loggers for the step or epoch that is now ending."""
    return trainer._logger_connector.metrics["log"]


def logged_so_far(trainer: Trainer) -> dict[str, Tensor]:
    """Return the last value logged under each name, which is the same object until it changes."""
    return trainer._logger_connector._logged_metrics


def step_monitors(trainer: Trainer) -> list[tuple[str, int]]:
    """Return the metrics that are read in mid-epoch, each with its period in optimizer steps."""
    savers: list[Any] = trainer.checkpoint_callbacks
    monitors = [
        (callback.monitor, 1 if callback._train_time_interval else callback._every_n_train_steps)
        for callback in savers
        if hasattr(callback, "_every_n_train_steps")  # a ModelCheckpoint of either namespace
    ]
    monitors += [(c.monitor, 1) for c in trainer.lr_scheduler_configs if c.interval == "step"]
    return [(name, period) for name, period in monitors if name and period]


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Return the loss scale that is still in the gradients during ``on_before_optimizer_step``.

    A fused optimizer unscales inside its own step. Finding the scale then waits for the device.
    """
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
        return 1.0
    return float(scaler.get_scale())
