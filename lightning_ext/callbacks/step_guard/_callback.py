"""The callback: its options, what it tells the user, and the checkpoints it holds back."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from lightning_ext._compat.hooks import (
    gate_checkpoints,
)
from lightning_ext._compat.lightning import (
    callbacks_of,
    current_step,
    fires,
    hides_gradients,
    is_logging_step,
)
from lightning_ext._migrations import check_version, stamp
from lightning_ext._utils import keys
from lightning_ext._utils.errors import InputError, check_choice, check_count
from lightning_ext.callbacks._exact_accumulation import ExactAccumulation, counts_nothing
from lightning_ext.callbacks._selection import is_new_run
from lightning_ext.callbacks._tracing._rerun import attached_copy, run_once
from lightning_ext.callbacks._watcher import Watcher
from lightning_ext.callbacks.step_guard import _saved
from lightning_ext.callbacks.step_guard._fit import GuardedFit
from lightning_ext.callbacks.step_guard._incident import (
    Incident,
    StepGuardError,
    StepGuardWarning,
)
from lightning_ext.callbacks.step_guard._window import (
    FiniteWeights,
    Tally,
)
from lightning_ext.writers import write_finding, writer_for

Action = Literal["skip", "warn", "stop", "raise"]

_MOST_WARNINGS, _MOST_INCIDENTS = 10, 1000
_MOST_STEPS_UNREAD = 1000


class StepGuard(Watcher):
    """Skips optimizer steps with NaN or inf, reports spikes, and names the rows and the line.

    It checks the loss and the gradient norm before each update. A skipped step leaves the weights,
    the optimizer's state, the buffers, the metrics, the logs and the model's attributes unchanged.
    All ranks decide together, and a run without a bad step is bit-identical with and without it.

    A spread is the distance from the median to the 95th percentile, with floors that keep a hard
    batch from being a spike near a loss of zero. A gradient norm needs twice the threshold, and an
    unusually large or small batch more. Detection starts after 20 steps, and again after four
    spikes in a row, which are a new level. A ``GradScaler``'s overflow is skipped, but is no
    incident. The first 10 incidents give a warning.

    Rows are named only if the batch is fine without them and its fields are batch-first. Neither
    they nor the line are named if the problem does not recur, the step takes ``dataloader_iter`` or
    calls ``torch.distributed``, its batches exceed 512 MiB, or after 100 incidents. A saved batch
    has up to 64 MiB, loads with ``weights_only=True``, and holds ``batch``, ``batch_idx``,
    ``rows``, ``message``, ``precision`` and ``random``.

    - Attributes are put back after ``on_train_batch_end``. A skip does not undo changes in place to
      a plain attribute's tensor of over 1 MiB, or to a container of over 1,024 entries other than
      appending, nor a library's attributes, nor a lazy layer's very first batch.
    - Python's and NumPy's random states are kept once a step has been seen to draw from them. The
      first 16 batches are probed, and then every 17th.
    - Several optimizer steps in one ``training_step`` must go through ``self.optimizers()``, and
      each but the last costs a copy of the weights and the optimizer's state. With a ``GradScaler``
      there, a NaN in the backward pass is taken for an overflow until the scale is 1.
    - If an update itself overflows, ``ModelCheckpoint`` writes no new file, and ``save_checkpoint``
      raises. Under ``ddp_spawn``, ``incidents`` stays empty in the main process.

    Args:
        on_non_finite: What to do about NaN or inf. ``"skip"``, ``"stop"`` and ``"raise"`` all skip
            the update, and ``"warn"`` applies it.
        on_spike: The same for a loss or a gradient norm that is far above those of recent steps.
        spike_threshold: How far above, in units of their spread. Lower it to catch smaller spikes.
        max_skips_in_a_row: The fit stops after this many, unless it only has a stretch of batches
            to skip, such as those with no target.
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

    _stays_attached = True  # after a fault, for the sum that the other ranks expect on each step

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
        self._finite_weights: FiniteWeights | None = None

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
        batch = move_data_to_device(micro.batch, trainer.strategy.root_device)
        return run_once(trainer, replace(micro, batch=batch)).loss

    def state_dict(self) -> dict[str, Any]:
        return stamp("checkpoint") | self._tally.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("checkpoint", state_dict, "The state of StepGuard")
        self._tally.load(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()
        self.incidents, self.stopped, self._finite_weights = [], False, None
        if hides_gradients(trainer):
            rank_zero_warn(
                f"StepGuard is off: {type(trainer.strategy).__name__} does not leave gradients on "
                "the model's parameters. DDP, FSDP and ZeRO are supported."
            )
            return
        if is_new_run(trainer) and trainer.ckpt_path is None:
            self._tally.load({})
        self._tally.skipped_in_a_row = 0
        self._is_exact = any(isinstance(c, ExactAccumulation) for c in callbacks_of(trainer))
        self._finite_weights = None if self.on_non_finite == "warn" else FiniteWeights(pl_module)
        self._run = run = GuardedFit(self, self._tally, trainer)
        if self._finite_weights is not None:
            holds_back = partial(run._safely, self._holds_back_checkpoint, trainer)
            run.hooks.enter_context(gate_checkpoints(trainer, lambda: not holds_back()))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._end_steps_by_hand(trainer, pl_module)
            self._run.start_epoch()

    def _end_steps_by_hand(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:  # it may have stepped as the epoch ended
            self.on_train_batch_end(trainer, pl_module)
            if self._run is not None:
                self._run.finish_undoing()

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
            scalars = self._tally.scalars(self._gather(trainer), was_applied=run.was_applied)
            writer_for(trainer).scalars(scalars)
        elif fires(current_step(trainer), _MOST_STEPS_UNREAD):
            self._tally.read_clipping(self._gather(trainer))
        if run.incident is not None:
            self._act(run.incident, run, trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._heal_open_window()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.retake_carried()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.interrupted:  # the other ranks may be anywhere
            return
        self._heal_open_window()
        if broken := self._broken(trainer):
            raise StepGuardError(broken)
        self._tally.read_clipping(self._gather(trainer))
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_steps_by_hand(trainer, pl_module)
        self._detach()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        with suppress(RuntimeError):  # the device may be what has failed
            self._heal_open_window()  # a checkpoint may follow
        super().on_exception(trainer, pl_module, exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_off:
            self._detach()

    def _detach(self) -> None:
        if self._run is not None:
            self._run.hooks.close()
        self._run = None

    def _act(self, incident: Incident, run: GuardedFit, trainer: Trainer) -> None:
        """Every rank comes here with the same incident."""
        if len(self.incidents) < _MOST_INCIDENTS:
            self.incidents.append(incident)
            fields = {"kind": incident.kind, "cause": run.cause, "rows": incident.rows}
            write_finding(trainer, keys.INCIDENTS, incident.message, incident.step, **fields)
        if run.action == "raise":
            self._agree(trainer)
            raise StepGuardError(incident.message)
        if len(self.incidents) <= _MOST_WARNINGS or run.action == "stop":
            last = f"\n  Further incidents go to the loggers alone, as {keys.INCIDENTS}."
            _warn(
                trainer, incident.message + (last if len(self.incidents) == _MOST_WARNINGS else "")
            )
        in_a_row = self._tally.skipped_in_a_row
        cause = run.streak.why_stop(in_a_row, self.max_skips_in_a_row)
        if cause and run.action == "skip":
            message = f"It has skipped {in_a_row} steps in a row, and stops the fit. {cause}"
            write_finding(trainer, keys.INCIDENTS, message, incident.step, kind="too_many_skips")
            _warn(trainer, message)
        if run.action == "stop" or cause:
            self._agree(trainer)
            trainer.should_stop = self.stopped = True

    def _heal_open_window(self) -> bool:
        """Take a NaN out of the buffers now, if its window is going to be skipped anyway."""
        if (run := self._run) is None:
            return False
        run.finish_undoing()
        if self.on_non_finite == "warn" or run.window is None or not run.window.is_doomed():
            return False
        run.undo(run.window)
        return True

    def _holds_back_checkpoint(self, trainer: Trainer) -> bool:
        if any(self._gather(trainer)(self._heal_open_window())):
            return True  # its gradients would be saved too
        if broken := self._broken(trainer):
            _warn(trainer, f"{broken} Earlier ones are kept.")
        return bool(broken)

    def _broken(self, trainer: Trainer) -> str | None:
        weights = self._finite_weights
        name = weights.broken(trainer, self._gather(trainer)) if weights else None
        return (
            name and f"No checkpoint is saved, because training has put NaN or inf into `{name}`."
        )


def _warn(trainer: Trainer, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(f"StepGuard: {message}", StepGuardWarning, stacklevel=2)
