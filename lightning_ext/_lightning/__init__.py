"""What Lightning does not offer in public: its private names, ranks, strategies and windows."""

from lightning_ext._lightning._accumulation import Normaliser, check_exactness
from lightning_ext._lightning._hooks import SeesBatchesMove
from lightning_ext._lightning._private import (
    attached_trainer,
    batch_index,
    callbacks_of,
    cli_arguments,
    closes_window,
    current_step,
    datamodule_of,
    ends_epoch,
    is_trial,
    logged_so_far,
    logger_prefix,
    logging_period,
    pending_logs,
    running_loaders,
    step_monitors,
    step_values,
    stored_step,
)
from lightning_ext._lightning._ranks import counted_here, gather_for, gather_metric_state
from lightning_ext._lightning._repeats import without_repeats
from lightning_ext._lightning._strategies import (
    forbids_unused_parameters,
    gradient_scale,
    hides_gradients,
    hides_parameters,
    loss_scale,
    swaps_parameters,
    why_untraceable,
)

__all__ = [
    "Normaliser",
    "SeesBatchesMove",
    "attached_trainer",
    "batch_index",
    "callbacks_of",
    "check_exactness",
    "cli_arguments",
    "closes_window",
    "counted_here",
    "current_step",
    "datamodule_of",
    "ends_epoch",
    "forbids_unused_parameters",
    "gather_for",
    "gather_metric_state",
    "gradient_scale",
    "hides_gradients",
    "hides_parameters",
    "is_trial",
    "logged_so_far",
    "logger_prefix",
    "logging_period",
    "loss_scale",
    "pending_logs",
    "running_loaders",
    "step_monitors",
    "step_values",
    "stored_step",
    "swaps_parameters",
    "why_untraceable",
    "without_repeats",
]
