"""What Lightning does not offer in public: its private names, ranks, strategies and windows."""

from lightning_ext._lightning._accumulation import Counter, TermsWindow, Window, check_window
from lightning_ext._lightning._hooks import HookedModule, put_first, remove_callbacks
from lightning_ext._lightning._look_ahead import (
    can_read_ahead,
    watch_fetches,
)
from lightning_ext._lightning._loop_position import stop_as_on_sigterm
from lightning_ext._lightning._pace import Throughput, fires, is_logging_step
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
    pending_logs,
    running_loaders,
    step_monitors,
    step_values,
    stored_step,
)
from lightning_ext._lightning._ranks import (
    counted_here,
    gather_all,
    gather_for,
    gather_metric_state,
)
from lightning_ext._lightning._repeats import without_repeats
from lightning_ext._lightning._resume import Resumption
from lightning_ext._lightning._strategies import (
    can_rescale_gradients,
    forbids_unused_parameters,
    gradient_scale,
    hides_gradients,
    hides_parameters,
    loss_scale,
    swaps_parameters,
    why_untraceable,
)
from lightning_ext._lightning._twins import (
    Callback,
    explain_in_twin_trainer,
    in_namespace_of,
    pass_as_twin,
    with_twins,
)

__all__ = [
    "Callback",
    "Counter",
    "HookedModule",
    "Resumption",
    "TermsWindow",
    "Throughput",
    "Window",
    "attached_trainer",
    "batch_index",
    "callbacks_of",
    "can_read_ahead",
    "can_rescale_gradients",
    "check_window",
    "cli_arguments",
    "closes_window",
    "counted_here",
    "current_step",
    "datamodule_of",
    "ends_epoch",
    "explain_in_twin_trainer",
    "fires",
    "forbids_unused_parameters",
    "gather_all",
    "gather_for",
    "gather_metric_state",
    "gradient_scale",
    "hides_gradients",
    "hides_parameters",
    "in_namespace_of",
    "is_logging_step",
    "is_trial",
    "logged_so_far",
    "logger_prefix",
    "loss_scale",
    "pass_as_twin",
    "pending_logs",
    "put_first",
    "remove_callbacks",
    "running_loaders",
    "step_monitors",
    "step_values",
    "stop_as_on_sigterm",
    "stored_step",
    "swaps_parameters",
    "watch_fetches",
    "why_untraceable",
    "with_twins",
    "without_repeats",
]
