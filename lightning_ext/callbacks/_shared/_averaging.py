"""What the callbacks that keep moving averages share: when to work them out, and their state."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext._core import check_format_version, logged_keys, send
from lightning_ext._lightning import (
    Callback,
    callbacks_of,
    current_step,
    fires,
    gather_for,
    step_monitors,
)
from lightning_ext.callbacks._shared._schedule import is_new_run
from lightning_ext.stats import Averages

FORMAT_VERSION = 1

# Noted values are small tensors, so a run that hardly ever logs must still let go of them.
_MOST_STEPS_UNREAD = 1000


class AveragingCallback(Callback):
    """Notes values on every step, and reads them only when something is about to look."""

    def __init__(self, decay: float | None, window: int | None, **identity: object) -> None:
        self._averages = Averages(decay, window)
        smoothing = {"window": window} if window else {"decay": self._averages.decay}
        # Lightning asks for the key at every hook.
        self._state_key = self._generate_state_key(**smoothing, **identity)
        self._monitors: list[tuple[str, int]] = []
        self._reported: set[str] = set()

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "averages": self._averages.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        what = f"The state of {type(self).__name__}"
        check_format_version(what, state_dict.get("format_version"), FORMAT_VERSION)
        self._averages.load_state_dict(state_dict["averages"])

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `state_dict` has no Trainer with which to reach the values noted on other ranks.
        if self.state_key in checkpoint.get("callbacks", ()):
            self._averages.fold(gather_for(trainer))
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_new_run(trainer):
            self._averages.load_state_dict({})
            self._reported.clear()
        self._monitors = step_monitors(trainer)
        self._publish(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._refresh(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refresh(trainer)

    def _refresh_if_watched(self, trainer: Trainer) -> None:
        """At the end of a step that logs nothing, keep up with a checkpoint or a scheduler."""
        watched = any(
            trainer.global_step % period == 0 and self._may_average(name)
            for name, period in self._monitors
        )
        if watched or fires(current_step(trainer), _MOST_STEPS_UNREAD):
            self._refresh(trainer)

    def _may_average(self, name: str) -> bool:
        """Say whether a monitored name may be one of ours. All ranks must get the same answer."""
        return True

    def _refresh(self, trainer: Trainer) -> dict[str, float]:
        """Bring the averages up to date on all ranks, and return the scalars to log."""
        self._averages.fold(gather_for(trainer))
        scalars = self._publish(trainer)
        for name, average in self._averages.series.items():
            if not average.non_finite:
                continue
            scalars[name + logged_keys.NON_FINITE_SUFFIX] = average.non_finite
            if name not in self._reported and average.first_bad_step is not None:
                self._reported.add(name)
                rank_zero_warn(
                    f"An input to {name} was NaN or infinite, first at step "
                    f"{average.first_bad_step}. The average is of the finite ones, and "
                    f"{name}_non_finite counts the others.{_advice(trainer)}"
                )
        return scalars

    def _publish(self, trainer: Trainer) -> dict[str, float]:
        """Show the averages to monitors, and return them."""
        series = self._averages.series.items()
        values = {name: a.value for name, a in series if a.is_lost or not math.isnan(a.value)}
        if values:
            # On the device, because EarlyStopping and ModelCheckpoint share decisions from there.
            tensor = torch.tensor(list(values.values()), dtype=torch.float32)
            tensor = send(tensor, trainer.strategy.root_device)
            trainer.callback_metrics.update(zip(values, tensor.unbind(), strict=True))
        return values


def _advice(trainer: Trainer) -> str:
    kinds = {kind.__name__ for callback in callbacks_of(trainer) for kind in type(callback).__mro__}
    return "" if "StepGuard" in kinds else " StepGuard would skip such a step, and find its cause."
