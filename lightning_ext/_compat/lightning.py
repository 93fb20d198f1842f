"""What the Trainer knows but keeps private, and what each strategy lets other code see and do.

Every private name of Lightning that this folder uses is listed here, and probed on import.
"""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ext._compat.torch import is_compiled
from lightning_ext._utils.errors import untested_version

_PRIVATE_NAMES = {
    "LightningModule": "_apply_batch_transfer_handler _load_from_state_dict _trainer",
    "Trainer": "_accelerator_connector _active_loop _checkpoint_connector _logger_connector "
    "_signal_connector",
    "callbacks.Callback": "_generate_state_key",
    "callbacks.ModelCheckpoint": "_every_n_train_steps _train_time_interval "
    "_save_last_checkpoint _save_topk_checkpoint",
    "cli.LightningCLI": "_parser",
    "core.mixins.hparams_mixin": "_given_hyperparameters",
    "loops._EvaluationLoop": "_combined_loader",
    "loops._FitLoop": "_combined_loader _combined_loader_states_to_load _data_fetcher _data_source "
    "_last_train_dl_reload_epoch _load_combined_loader_states _should_accumulate",
    "loops._PredictionLoop": "_combined_loader",
    "loops._TrainingEpochLoop": "_batches_that_stepped _results _skip_next_val",
    "overrides.distributed._IndexBatchSamplerWrapper": "_batch_sampler",
    "plugins.Precision": "_clip_gradients",
    "trainer.connectors.checkpoint_connector._CheckpointConnector": "_loaded_checkpoint "
    "_user_managed "
    "_parse_ckpt_path _restore_modules_and_callbacks _select_ckpt_path dump_checkpoint "
    "restore_model",
    "trainer.connectors.logger_connector._LoggerConnector": "_callback_metrics _logged_metrics",
    "trainer.connectors.logger_connector.result._ResultMetric": "_forward_cache",
    "utilities.CombinedLoader": "_state_dicts",
}


def probe_private_names() -> None:
    """Refuse a Lightning that lacks one of them, on a class or among what its constructor sets."""
    for path, names in _PRIVATE_NAMES.items():
        try:
            owner = pkgutil.resolve_name(f"lightning.pytorch.{path}")
        except (AttributeError, ImportError):
            owner = None
        classes = getattr(owner, "__mro__", ())
        members = (member for cls in classes for member in vars(cls).items())
        makers = [inspect.unwrap(member) for name, member in members if "__init" in name]
        codes = [maker.__code__ for maker in makers if inspect.isfunction(maker)]
        assigned = {name for code in codes for name in code.co_names}
        for name in names.split():
            if name not in assigned and not hasattr(owner, name):
                raise untested_version("lightning", f"{path}.{name}", "2.6")


probe_private_names()

_SHARDING = {"ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"}


def current_step(trainer: Trainer) -> int:
    """Return the loggers' x-axis: the number of accumulation windows finished so far."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def batch_index(trainer: Trainer) -> int:
    """Return the running training batch's index in its epoch."""
    return trainer.fit_loop.epoch_loop.batch_idx


def closes_window(trainer: Trainer) -> bool:
    """Say whether the optimizer steps after the training batch that is now running."""
    if trainer.accumulate_grad_batches == 1:
        return True
    strategy: Any = trainer.strategy
    if strategy.handles_gradient_accumulation and hasattr(strategy.model, "micro_steps"):
        # DeepSpeed counts by itself, across epochs.
        batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        done: int = strategy.model.micro_steps + (batches.ready > batches.processed)
        return done % trainer.accumulate_grad_batches == 0
    return not trainer.fit_loop._should_accumulate()


def align_engine(trainer: Trainer) -> None:
    """Tell DeepSpeed, which would start a new window, how far a resumed epoch has come."""
    engine: Any = trainer.strategy.model
    if trainer.strategy.handles_gradient_accumulation and hasattr(engine, "micro_steps"):
        engine.micro_steps = trainer.fit_loop.epoch_loop.batch_progress.current.ready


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
    window_end = (batch_index(trainer) // size + 1) * size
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


def unscales_in_step(optimizer: Optimizer) -> bool:
    """Say whether the optimizer takes a ``GradScaler``'s factor out itself, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer. The public property raises if there is none."""
    return module._trainer


def position_in_window(trainer: Trainer) -> int:
    """Return how many micro-batches of its accumulation window came before the running one."""
    return batch_index(trainer) % trainer.accumulate_grad_batches


def running_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the running validation, test or prediction, by ``dataloader_idx``."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def manual_step_counter(trainer: Trainer) -> Any:
    """Return what counts the steps that a module takes by hand."""
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress


def training_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the running fit, once they are made."""
    combined: Any = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def training_source(trainer: Trainer) -> object:
    """Return the DataModule, the loaders or the module that a fit takes its batches from."""
    return trainer.fit_loop._data_source.instance


def unwrap_batch_sampler(batch_sampler: Any) -> Any:
    """Return the user's batch sampler, which Lightning wraps for prediction."""
    from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

    is_wrapped = isinstance(batch_sampler, _IndexBatchSamplerWrapper)
    return batch_sampler._batch_sampler if is_wrapped else batch_sampler


def cli_arguments(cls: type) -> dict[str, Any]:
    """Return the configuration of the ``cls`` that LightningCLI is making now, if it is."""
    from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters

    given = _given_hyperparameters.get() or {}
    is_for_cls = given.get("_class_path", cls.__name__).rpartition(".")[2] == cls.__name__
    return given if is_for_cls else {}


def datamodule_of(trainer: Trainer) -> object:
    """Return the Trainer's DataModule, or ``None``."""
    return vars(trainer).get("datamodule")


def change_logged_arguments(owner: object, change: Callable[[Any], Any]) -> None:
    """Change what the loggers get of a module's or a DataModule's saved hyperparameters."""
    if (logged := getattr(owner, "_hparams_initial", None)) is not None:
        vars(owner)["_hparams_initial"] = change(logged)


def logger_prefix(logger: object) -> str | None:
    """Return what a logger puts before the names that go through ``log_metrics``."""
    return vars(logger).get("_prefix")


def state_key_of(callback: Callback, **identity: object) -> str:
    """Return the key that tells a callback's state from that of others of its class."""
    return callback._generate_state_key(**identity)


def cluster_of(trainer: Trainer) -> object:
    """Return the ``ClusterEnvironment``, which a strategy for one device does not have."""
    return trainer._accelerator_connector.cluster_environment


def load_only_what_is_named(trainer: Trainer) -> None:
    """Keep a Trainer from loading an ``hpc_ckpt_*.ckpt`` that any SLURM job has left behind."""
    vars(trainer._checkpoint_connector)["_parse_ckpt_path"] = _named_checkpoint


def _named_checkpoint(stage: object, ckpt_path: Any, *_: Any, **__: Any) -> Any:
    return ckpt_path


def subcommand_parser(cli: Any, subcommand: str) -> Any:
    """Return a ``LightningCLI``'s parser for one of its subcommands."""
    return cli._parser(subcommand)


def stored_step(checkpoint: dict[str, Any]) -> int:
    """Return `current_step` as it was when a checkpoint was saved."""
    return int(checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"])


def resumed_step(trainer: Trainer) -> int:
    """Return `current_step`, or as a fit starts, the one that it is about to restore."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    return stored_step(checkpoint) if "loops" in checkpoint else current_step(trainer)


def zero_optimizer(trainer: Trainer) -> Any:
    """Return DeepSpeed's optimizer, if the fit has one that divides the gradients among ranks."""
    is_deepspeed = is_any_of(trainer, {"DeepSpeedStrategy"})
    optimizer = next(iter(trainer.optimizers), None) if is_deepspeed else None
    return optimizer if type(optimizer).__name__.startswith("DeepSpeedZeroOptimizer") else None


def hides_parameters(trainer: Trainer) -> bool:
    """Say whether the strategy keeps parameters where a callback cannot read them."""
    return is_any_of(trainer, {"DeepSpeedStrategy", "XLAFSDPStrategy"}) and not zero_optimizer(
        trainer
    )


def is_any_of(trainer: Trainer, names: set[str]) -> bool:
    """Go by name, which also serves a Trainer from ``pytorch_lightning``."""
    return any(kind.__name__ in names for kind in type(trainer.strategy).__mro__)


def hides_gradients(trainer: Trainer) -> bool:
    """Say whether the strategy keeps gradients where a callback cannot read them."""
    return hides_parameters(trainer) or is_any_of(trainer, {"XLAStrategy"})


def can_rescale_gradients(trainer: Trainer) -> bool:
    """Say whether the gradients of an unfinished accumulation window can be changed in place."""
    known = is_any_of(trainer, {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"})
    return known and not trainer.strategy.handles_gradient_accumulation


def gradient_divisor(trainer: Trainer) -> int:
    """Return what a micro-batch's gradient is divided by on its way to the optimizer."""
    # Lightning divides by the window's size, and the strategy averages over the ranks.
    size = trainer.accumulate_grad_batches
    engine = size if is_any_of(trainer, {"DeepSpeedStrategy"}) else 1  # which divides again
    return size * engine * trainer.world_size


def swaps_parameters(trainer: Trainer) -> bool:
    """Say whether the model swaps its parameters for gathered copies while it runs."""
    return is_any_of(trainer, _SHARDING)


def why_untraceable(trainer: Trainer) -> str | None:
    """Say why a step's operations cannot be followed, if they cannot."""
    if is_compiled(trainer.lightning_module):
        return "the model is compiled"
    return "the model is sharded" if swaps_parameters(trainer) else None


def forbids_unused_parameters(trainer: Trainer) -> bool:
    """Say whether DDP will raise if a parameter gets no gradient."""
    model = trainer.strategy.model
    return isinstance(model, DistributedDataParallel) and not (
        model.find_unused_parameters or model.static_graph
    )


def unit_loss_scale(trainer: Trainer) -> Tensor | None:
    """Return the ``GradScaler``'s factor on the device, if there is one."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return None
    scale: Tensor = scaler.scale(
        torch.ones((), dtype=torch.float32, device=trainer.strategy.root_device)
    )
    return scale


def loss_scale(trainer: Trainer) -> float | None:
    """Return the same as a number. It syncs with the device."""
    scale = unit_loss_scale(trainer)
    return None if scale is None else float(scale)


def engine_scale(trainer: Trainer) -> float | None:
    """Return DeepSpeed's own factor in float16. It is in the gradients, but not in the loss."""
    zero = zero_optimizer(trainer)
    return float(zero.loss_scale) if zero and trainer.precision.startswith("16") else None


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Return the loss scale that is still in the gradients during ``on_before_optimizer_step``."""
    return (loss_scale(trainer) if unscales_in_step(optimizer) else engine_scale(trainer)) or 1.0


def fires(index: int, period: int | None) -> bool:
    """Say whether a step or epoch, counted from 0, is the last of a period."""
    return bool(period and (index + 1) % period == 0)


def is_logging_step(trainer: Trainer) -> bool:
    """Say whether Lightning logs on this step.

    Unlike Lightning's own test it ignores ``should_stop``, which ranks may disagree on.
    """
    return fires(current_step(trainer), logging_period(trainer))
