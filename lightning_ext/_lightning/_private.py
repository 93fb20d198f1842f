"""What the Trainer knows, but keeps under private names or leaves undeclared."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import uses_private_names

private = uses_private_names("lightning", "2.6.0 to 2.6.6")


@private
def current_step(trainer: Trainer) -> int:
    """Return the loggers' x-axis: the number of accumulation windows finished so far."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@private
def batch_index(trainer: Trainer) -> int:
    """Return the running training batch's index in its epoch."""
    return trainer.fit_loop.epoch_loop.batch_idx


@private
def closes_window(trainer: Trainer) -> bool:
    """Say whether the optimizer steps after the training batch that is now running."""
    return not trainer.fit_loop._should_accumulate()


@private
def is_trial(trainer: Trainer) -> bool:
    """Say whether this is a ``fast_dev_run``."""
    return bool(vars(trainer)["fast_dev_run"])  # type checkers do not see the attribute


@private
def logging_period(trainer: Trainer) -> int:
    """Return how many steps lie between Lightning's writes, or 0 if it makes none."""
    return 1 if is_trial(trainer) else int(vars(trainer)["log_every_n_steps"])


@private
def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's callbacks, in the order in which it calls them."""
    return list(vars(trainer)["callbacks"])


def ends_epoch(trainer: Trainer) -> bool:
    """Say whether the running batch is in the epoch's last accumulation window.

    A loader of unknown length tells only at its very last batch.
    """
    size = trainer.accumulate_grad_batches
    window_end = (batch_index(trainer) // size + 1) * size
    return window_end >= trainer.num_training_batches or trainer.is_last_batch


@private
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


@private
def pending_logs(trainer: Trainer) -> dict[str, Tensor]:
    """Return what Lightning sends to the loggers for the step or epoch that is now ending."""
    return trainer._logger_connector.metrics["log"]


@private
def logged_so_far(trainer: Trainer) -> dict[str, Tensor]:
    """Return the last value logged under each name, which is the same object until it changes."""
    return trainer._logger_connector._logged_metrics


@private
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


def unscales_in_step(optimizer: Optimizer) -> bool:
    """Say whether the optimizer takes a ``GradScaler``'s factor out itself, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@private
def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer. The public property raises if there is none."""
    return module._trainer


def position_in_window(trainer: Trainer) -> int:
    """Return how many micro-batches of its accumulation window came before the running one."""
    return batch_index(trainer) % trainer.accumulate_grad_batches


@private
def running_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the running validation, test or prediction, by ``dataloader_idx``."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


@private
def manual_step_counter(trainer: Trainer) -> Any:
    """Return what counts the steps that a module takes by hand."""
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress


@private
def training_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the running fit."""
    combined: Any = trainer.fit_loop._combined_loader
    return list(combined.flattened)


@private
def training_source(trainer: Trainer) -> object:
    """Return the DataModule, the loaders or the module that a fit takes its batches from."""
    return trainer.fit_loop._data_source.instance


@private
def unwrap_batch_sampler(batch_sampler: Any) -> Any:
    """Return the user's batch sampler, which Lightning wraps for prediction."""
    from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

    is_wrapped = isinstance(batch_sampler, _IndexBatchSamplerWrapper)
    return batch_sampler._batch_sampler if is_wrapped else batch_sampler


@private
def cli_arguments(cls: type) -> dict[str, Any]:
    """Return the configuration of the ``cls`` that LightningCLI is making now, if it is."""
    from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters

    given = _given_hyperparameters.get() or {}
    is_for_cls = given.get("_class_path", cls.__name__).rpartition(".")[2] == cls.__name__
    return given if is_for_cls else {}


def datamodule_of(trainer: Trainer) -> object:
    """Return the Trainer's DataModule, or ``None``."""
    return vars(trainer).get("datamodule")


def logger_prefix(logger: object) -> str | None:
    """Return what a logger puts before the names that go through ``log_metrics``."""
    return vars(logger).get("_prefix")


def stored_step(checkpoint: dict[str, Any]) -> int:
    """Return `current_step` as it was when a checkpoint was saved."""
    return int(checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"])


@private
def resumed_step(trainer: Trainer) -> int:
    """Return `current_step`, or as a fit starts, the one that it is about to restore."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    return stored_step(checkpoint) if "loops" in checkpoint else current_step(trainer)
