"""A smoothed training loss, and the base of the callbacks that keep moving averages."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from lightning_ext._compat.hooks import was_skipped
from lightning_ext._compat.lightning import (
    callbacks_of,
    closes_window,
    current_step,
    fires,
    is_logging_step,
    state_key_of,
    step_monitors,
    step_values,
)
from lightning_ext._migrations import check_version, stamp
from lightning_ext._utils import keys
from lightning_ext._utils.devices import send
from lightning_ext._utils.errors import InputError
from lightning_ext.callbacks._exact_accumulation import ExactAccumulation
from lightning_ext.callbacks._selection import check_patterns, is_new_run
from lightning_ext.callbacks._watcher import Watcher
from lightning_ext.losses import LOSS_TERMS_KEY, NAMED_TERMS_KEY, LossTerms, at_least_float32
from lightning_ext.stats import Averages, total_and_count
from lightning_ext.writers import writer_for

# Noted values are small tensors, so a run that hardly ever logs must still let go of them.
_MOST_STEPS_UNREAD = 1000

LOSS = keys.TRAIN_LOSS

# Under manual optimization a step often returns nothing, and logs its loss by one of these names.
_LOGGED_LOSSES = (LOSS, "train_loss", "loss")


class AveragingCallback(Watcher):
    """Notes values on every step, and reads them only when something is about to look."""

    def __init__(self, decay: float | None, window: int | None, **identity: object) -> None:
        self._averages = Averages(decay, window)
        smoothing = {"window": window} if window else {"decay": self._averages.decay}
        # Lightning asks for the key at every hook.
        self._state_key = state_key_of(self, **smoothing, **identity)
        self._monitors: list[tuple[str, int]] = []
        self._reported: set[str] = set()

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        return stamp("checkpoint") | {"averages": self._averages.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("checkpoint", state_dict, f"The state of {type(self).__name__}")
        self._averages.load_state_dict(state_dict["averages"])

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `state_dict` has no Trainer with which to reach the values noted on other ranks.
        if self.state_key in checkpoint.get("callbacks", ()):
            self._averages.fold(self._gather(trainer))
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

    def _turn_off(self, trainer: Trainer, error: Exception) -> None:
        """Take the averages away. A monitor would read a value that stands still as a plateau."""
        super()._turn_off(trainer, error)
        for name in self._averages.series:
            trainer.callback_metrics.pop(name, None)
            trainer.progress_bar_metrics.pop(name, None)

    def _refresh_if_watched(self, trainer: Trainer) -> None:
        """At the end of a step that logs nothing, keep up with a checkpoint or a scheduler."""
        watched = self._monitors and any(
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
        self._averages.fold(self._gather(trainer))
        scalars = self._publish(trainer)
        for name, average in self._averages.series.items():
            if not average.non_finite:
                continue
            scalars[name + keys.NON_FINITE_SUFFIX] = average.non_finite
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


class MovingAverageSummary(AveragingCallback):
    """Logs a moving average of the training loss, ``train/loss_avg``, and of any further values.

    It averages over every step and every rank, and logs at the Trainer's ``log_every_n_steps``.
    The average is debiased, so it is right from the first step, and it can be the ``monitor`` of a
    ``ModelCheckpoint`` or ``EarlyStopping``. NaN and infinite values are skipped, and counted in
    ``<name>_non_finite``. After five such steps in a row the average is NaN, until a finite one.

    With this package's modules or `ExactAccumulation`, a batch weighs as much as its count of
    targets. If ``training_step`` returns no loss, the one logged as ``train/loss``, ``train_loss``
    or ``loss`` is used. A second instance without a ``suffix`` logs ``train/loss_avg_2``. Values
    are also read from the device before validation, for a checkpoint or a monitor, at an epoch's
    end, and at least once in 1,000 steps.

    Args:
        decay: The decay of the exponential moving average, per step. The default is 0.95.
        window: Use a simple moving average over this many steps instead.
        keys: Further values to average, from the step's outputs or from ``self.log``.
        suffix: What is added to a key to name its average.
        prog_bar: Whether the progress bar shows the averages.

    Example:
        >>> average = MovingAverageSummary(window=100, keys=["accuracy"])  # adds accuracy_avg
        >>> trainer = Trainer(callbacks=[average])
    """

    def __init__(
        self,
        decay: float | None = None,
        window: int | None = None,
        keys: list[str] | None = None,
        *,
        suffix: str = keys.AVERAGE_SUFFIX,
        prog_bar: bool = True,
    ) -> None:
        if not suffix:
            raise InputError("suffix is empty, so an average would overwrite the value itself.")
        self.keys = [key for key in dict.fromkeys(check_patterns("keys", keys)) if key != LOSS]
        self.suffix, self.prog_bar = suffix, prog_bar
        super().__init__(decay, window, keys=self.keys, suffix=suffix)
        self._names = {key: key + suffix for key in (LOSS, *self.keys)}
        self._last_logged: dict[str, Tensor] = {}
        self._check_keys = self._has_logged = False
        self._number = ""  # what sets this instance's names apart from an earlier one's
        self._exact: ExactAccumulation | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Two instances would both claim the loss's name, so later ones are numbered.
        peers = [c for c in callbacks_of(trainer) if isinstance(c, MovingAverageSummary)]
        earlier = peers[: peers.index(self)] if self in peers else []
        for key in self._names:
            taken = sum(key in peer._names and peer.suffix == self.suffix for peer in earlier)
            self._names[key] = key + self.suffix + (f"_{taken + 1}" if taken else "")
        self._number = self._names[LOSS].removeprefix(LOSS + self.suffix)
        exact = (c for c in callbacks_of(trainer) if isinstance(c, ExactAccumulation))
        self._exact = next(exact, None)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        returned = outputs if isinstance(outputs, (dict, Mapping)) else {}
        step = current_step(trainer)
        # Lightning hands callbacks the loss after dividing it for accumulation.
        undivide = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
        loss = returned.get(LOSS_TERMS_KEY, returned.get("loss"))
        count = self._exact and self._exact._running_count()
        if count is not None and isinstance(loss, Tensor):
            total = (
                loss.detach().sum(dtype=at_least_float32(loss.dtype)) * (undivide * count)
                if count
                else loss.new_zeros(())
            )
            loss = LossTerms(total, torch.tensor(count))
        for name, terms in returned.get(NAMED_TERMS_KEY, {}).items():
            key = keys.key(keys.TRAIN, keys.LOSS, of=name)
            self._names.setdefault(key, key + self.suffix + self._number)
            self._note(key, step, terms)
        logged = self._newly_logged(trainer) if self.keys or loss is None else {}
        if loss is None:
            self._note(LOSS, step, next((logged[k] for k in _LOGGED_LOSSES if k in logged), None))
        else:
            self._note(LOSS, step, loss, undivide)
        for key in self.keys:
            if key == "loss" and loss is not None:
                self._note(key, step, loss, undivide)
            else:
                self._note(key, step, returned.get(key, logged.get(key)))

        if not closes_window(trainer):
            return
        if was_skipped(trainer):
            self._averages.leave_out(step)
        if is_logging_step(trainer):
            writer_for(trainer).scalars(self._refresh(trainer))
            self._has_logged = True
        elif self.prog_bar and not self._has_logged and (step + 1).bit_count() == 1:
            self._refresh(trainer)  # at steps 1, 2, 4 and so on, so that the bar is never empty
        else:
            self._refresh_if_watched(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        missing = [k for k in self.keys or [LOSS] if self._names[k] not in self._averages.series]
        if missing and self._check_keys:
            rank_zero_warn(
                f"MovingAverageSummary found no {', '.join(map(repr, missing))} in a whole epoch. "
                "Return a value from training_step, or self.log it there with on_step=True. "
                f"Logged so far: {sorted(self._last_logged)}."
            )
        self._check_keys = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._check_keys, self._has_logged = is_new_run(trainer), False

    def _newly_logged(self, trainer: Trainer) -> dict[str, Tensor]:
        """Return what ``self.log`` got since the last batch. An old value must not count again."""
        before, self._last_logged = self._last_logged, step_values(trainer)
        return {k: value for k, value in self._last_logged.items() if before.get(k) is not value}

    def _note(self, key: str, step: int, value: object, factor: int = 1) -> None:
        if isinstance(value, LossTerms):  # copied, since CUDA graphs write over their outputs
            total, count = value.total.detach().clone(), value.count.detach().clone()
            self._averages.note(self._names[key], step, total, count)
        elif isinstance(value, (Tensor, Real)):
            number = value if isinstance(value, Tensor) else float(value)
            self._averages.note(self._names[key], step, *total_and_count(number), factor)
        elif value is not None:
            raise InputError(
                f"MovingAverageSummary found a {type(value).__name__} under {key!r} in the step's "
                "outputs, but can average only a number, a tensor or LossTerms."
            )

    def _may_average(self, name: str) -> bool:
        return name in self._names.values()

    def _publish(self, trainer: Trainer) -> dict[str, float]:
        values = super()._publish(trainer)
        if self.prog_bar and values:
            trainer.progress_bar_metrics.update(values)
        return values
