"""The callback: its arguments, what it tells the user, and the checkpoints that it holds back."""

import os
import warnings
from contextlib import suppress
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from lightning_ext._core import (
    InputError,
    check_choice,
    check_count,
    check_format_version,
    logged_keys,
)
from lightning_ext._diagnosis import Incident, StepGuardError, StepGuardWarning, too_many_skips
from lightning_ext._lightning import (
    Callback,
    callbacks_of,
    current_step,
    fires,
    gate_checkpoints,
    gather_for,
    hides_gradients,
    is_logging_step,
    rehearse,
)
from lightning_ext.callbacks._exact_accumulation import ExactAccumulation, counts_nothing
from lightning_ext.callbacks._shared._schedule import is_new_run
from lightning_ext.callbacks._shared._trial import attached_copy
from lightning_ext.callbacks.step_guard import _saved
from lightning_ext.callbacks.step_guard._guarded_fit import GuardedFit
from lightning_ext.callbacks.step_guard._soundness import Soundness
from lightning_ext.callbacks.step_guard._tally import Tally
from lightning_ext.writers import writer_for

Action = Literal["skip", "warn", "stop", "raise"]

_FORMAT_VERSION = 1
_MOST_WARNINGS, _MOST_INCIDENTS = 10, 1000
_MOST_STEPS_UNREAD = 1000


class StepGuard(Callback):
    """Skips optimizer steps with NaN or inf, reports spikes, and names the rows and the line.

    It checks the loss and the gradient norm before each update. A skipped step leaves the weights,
    the optimizer's state and the buffers unchanged. All ranks decide together, and a run without a
    bad step is bit-identical with and without it.

    Args:
        on_non_finite: What to do about NaN or inf. ``"skip"``, ``"stop"`` and ``"raise"`` all skip
            the update, and ``"warn"`` applies it.
        on_spike: The same for a loss or a gradient norm that is far above those of recent steps.
        spike_threshold: How far above, in units of their spread. Lower it to catch smaller spikes.
        max_skips_in_a_row: The fit stops after this many, since no single batch is then the cause.
        max_saved_batches: How many bad batches to save in the run's folder.

    Attributes:
        incidents: The latest fit's first 1,000 bad steps. They are the same on every rank.
        stopped: Whether the guard has stopped that fit.

    Example:
        >>> guard = StepGuard(on_spike="skip")
        >>> trainer = Trainer(callbacks=[guard])
        >>> [(incident.step, incident.rows, incident.line) for incident in guard.incidents]
        []
    """

    def __init__(
        self,
        on_non_finite: Action = "skip",
        on_spike: Action = "warn",
        *,
        spike_threshold: float = 10.0,
        max_skips_in_a_row: int = 10,
        max_saved_batches: int = 10,
    ) -> None:
        for name, action in (("on_non_finite", on_non_finite), ("on_spike", on_spike)):
            check_choice(name, action, ("skip", "warn", "stop", "raise"))
        if not spike_threshold > 0:
            raise InputError(f"spike_threshold is {spike_threshold!r}, but must be above 0.")
        self.on_non_finite, self.on_spike = on_non_finite, on_spike
        self.spike_threshold = float(spike_threshold)
        self.max_skips_in_a_row = check_count("max_skips_in_a_row", max_skips_in_a_row)
        self.max_saved_batches = check_count("max_saved_batches", max_saved_batches, minimum=0)
        self.incidents: list[Incident] = []
        self.stopped = self._is_exact = False
        self._tally = Tally()
        self._run: GuardedFit | None = None
        self._all_came_with_batches = True  # of the skips in a row
        self._soundness: Soundness | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running fit."""
        return vars(self) | {"_run": None}

    @staticmethod
    def replay(path: str | os.PathLike[str], module: LightningModule) -> float:
        """Run a saved batch forward and backward once, so that a debugger can stop in the step.

        It has the incident's random state and precision, and the weights of ``module``, which does
        not change. Errors pass through, so ``torch.autograd.detect_anomaly()`` works around it.

        Args:
            path: An incident's ``path``.
            module: The module, or one loaded from a checkpoint near that step.

        Returns:
            The loss.
        """
        micro, precision = _saved.load(path)
        trainer = attached_copy(module, precision)
        with rehearse(trainer) as rehearsal:
            batch = move_data_to_device(micro.batch, trainer.strategy.root_device)
            return rehearsal.run(batch, micro.index, micro.random).loss

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": _FORMAT_VERSION, **self._tally.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        found = state_dict.get("format_version")
        check_format_version("The state of StepGuard", found, _FORMAT_VERSION)
        self._tally.load(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()
        self.incidents, self.stopped, self._soundness = [], False, None
        if hides_gradients(trainer):
            rank_zero_warn(
                f"StepGuard is off: {type(trainer.strategy).__name__} does not leave gradients on "
                "the model's parameters. DDP and ModelParallelStrategy (FSDP2) are supported."
            )
            return
        if is_new_run(trainer) and trainer.ckpt_path is None:
            self._tally.load({})
        self._tally.skipped_in_a_row = 0
        self._is_exact = any(isinstance(c, ExactAccumulation) for c in callbacks_of(trainer))
        self._run = GuardedFit(self, self._tally, trainer)
        if self.on_non_finite != "warn":
            self._soundness = Soundness(pl_module)
            self._run.hooks.enter_context(
                gate_checkpoints(trainer, lambda: self._may_save(trainer))
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._end_steps_by_hand(trainer, pl_module)
            self._run.start_epoch()

    def _end_steps_by_hand(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:  # it may have stepped as the epoch ended
            self.on_train_batch_end(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None:
            self._run.start_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        is_silenced = self._is_exact and counts_nothing(trainer)
        if self._run is not None and self._run.window is not None and not is_silenced:
            self._run.window.add_loss(loss)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (run := self._run) is None or not run.end_batch():
            return
        if is_logging_step(trainer) or not run.was_applied:
            writer_for(trainer).scalars(self._tally.scalars(trainer, was_applied=run.was_applied))
        elif fires(current_step(trainer), _MOST_STEPS_UNREAD):
            self._tally.read_clipping(trainer)
        if run.incident is not None:
            self._act(run.incident, run, trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._heal_open_window()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.interrupted:  # the other ranks may be anywhere
            return
        self._heal_open_window()
        if broken := self._broken(trainer):
            raise StepGuardError(broken)
        self._tally.read_clipping(trainer)
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_steps_by_hand(trainer, pl_module)
        self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        with suppress(RuntimeError):  # the device may be what has failed
            self._heal_open_window()  # a checkpoint may follow
        self._detach()

    def _detach(self) -> None:
        if self._run is not None:
            self._run.hooks.close()
        self._run = None

    def _act(self, incident: Incident, run: GuardedFit, trainer: Trainer) -> None:
        """Every rank comes here with the same incident."""
        if len(self.incidents) < _MOST_INCIDENTS:
            self.incidents.append(incident)
            writer_for(trainer).text(logged_keys.INCIDENTS, incident.message)
        if run.action == "raise":
            raise StepGuardError(incident.message)
        if len(self.incidents) <= _MOST_WARNINGS or run.action == "stop":
            last = f"\n  Further incidents go to the loggers alone, as {logged_keys.INCIDENTS}."
            _warn(trainer, incident.message + last * (len(self.incidents) == _MOST_WARNINGS))
        in_a_row = self._tally.skipped_in_a_row
        self._all_came_with_batches = run.came_with_batch and (
            in_a_row <= 1 or self._all_came_with_batches
        )
        if in_a_row == self.max_skips_in_a_row and run.action == "skip":
            message = too_many_skips(in_a_row, self._all_came_with_batches)
            writer_for(trainer).text(logged_keys.INCIDENTS, f"StepGuard: {message}")
            _warn(trainer, message)
        if run.action == "stop" or in_a_row >= self.max_skips_in_a_row:
            trainer.should_stop = self.stopped = True

    def _heal_open_window(self) -> bool:
        """Take a NaN out of the buffers now, if its window is going to be skipped anyway."""
        window = self._run.window if self._run and self.on_non_finite != "warn" else None
        if window is None or not window.is_doomed():
            return False
        window.undo()
        return True

    def _may_save(self, trainer: Trainer) -> bool:
        if any(gather_for(trainer)(self._heal_open_window())):
            return False  # its gradients would be saved too
        if broken := self._broken(trainer):
            _warn(trainer, f"{broken} Earlier ones are kept.")
        return not broken

    def _broken(self, trainer: Trainer) -> str | None:
        name = self._soundness.broken(trainer) if self._soundness else None
        return (
            name and f"No checkpoint is saved, because training has put NaN or inf into `{name}`."
        )


def _warn(trainer: Trainer, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(f"StepGuard: {message}", StepGuardWarning, stacklevel=2)
