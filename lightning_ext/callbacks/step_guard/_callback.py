"""The guard: judge each step, undo a bad one, tell the user, and hold back broken checkpoints."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._compat.hooks import (
    around_batches,
    gate_checkpoints,
    gate_steps,
    mark_skipped,
    takes_iterator,
    watch_clipping,
)
from lightning_ext._compat.lightning import (
    callbacks_of,
    closes_window,
    current_step,
    fires,
    hides_gradients,
    is_logging_step,
    is_trial,
    swaps_parameters,
    training_loaders,
    unit_loss_scale,
    unscales_in_step,
)
from lightning_ext._compat.sharding import flat_shards
from lightning_ext._compat.torch import registries
from lightning_ext._migrations import check_version, stamp
from lightning_ext._training.ranks import sum_over_ranks
from lightning_ext._utils import keys
from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.batches import KnowsSources
from lightning_ext._utils.errors import InputError, check_choice, check_count
from lightning_ext._utils.files import local_path
from lightning_ext._utils.redaction import redact
from lightning_ext._utils.state import Snapshot, finite_buffers
from lightning_ext.callbacks._exact_accumulation import ExactAccumulation, counts_nothing
from lightning_ext.callbacks._meetings import RankLeftError
from lightning_ext.callbacks._selection import is_new_run
from lightning_ext.callbacks._tracing._rerun import attached_copy, run_once
from lightning_ext.callbacks._watcher import Watcher
from lightning_ext.callbacks.step_guard import _saved
from lightning_ext.callbacks.step_guard._carried import Carried
from lightning_ext.callbacks.step_guard._incident import (
    Fault,
    Incident,
    StepGuardError,
    StepGuardWarning,
    describe_incident,
    investigate,
    overflows_only,
    shared_cause,
    vanished_eps,
)
from lightning_ext.callbacks.step_guard._streak import Streak
from lightning_ext.callbacks.step_guard._window import (
    SHARED,
    FiniteWeights,
    GuardedWindow,
    RandomReader,
    Reading,
    Tally,
)
from lightning_ext.writers import run_folder, write_finding, writer_for

Action = Literal["skip", "warn", "stop", "raise"]

_MOST_WARNINGS, _MOST_INCIDENTS = 10, 1000
_MOST_STEPS_UNREAD = 1000


_MOST_RERUNS = 100
# A fault that comes from the random numbers themselves would return with them.
_MOST_REWINDS_IN_A_ROW = 3


class GuardedFit:
    """Stands before each optimizer step until ``hooks`` is closed.

    Attributes:
        window: The open one, if any.
        incident: What went wrong in the window that has just closed.
        cause: What that incident has in common with any other that is like it.
        was_applied: Whether that window has changed the weights.
    """

    def __init__(self, guard: "StepGuard", tally: Tally, trainer: Trainer) -> None:
        self._guard, self._tally, self._trainer = guard, tally, trainer
        self._model = model = trainer.lightning_module
        self.window: GuardedWindow | None = None
        self.incident: Incident | None = None
        self.cause = ""
        self._gather = guard._gather(trainer)
        self.was_applied, self.streak = True, Streak(trainer, self._gather)
        self._random, self._sees_batches = (
            RandomReader(trainer.strategy.root_device),
            not takes_iterator(trainer),
        )
        self._undo_carried: Callable[[], None] | None = None
        self._fault: Fault | None = None
        self._skips = False
        self._stepped: list[Optimizer] = []  # in this window
        self._steps_in_last_window: int | None = None
        self._before_clipping: dict[Optimizer, Tensor] = {}
        self._reruns, self._flat = 0, flat_shards(trainer)
        self._is_spread = trainer.world_size > 1 or self._flat is not None
        self._list_buffers()
        guard._agree(trainer)
        self.hooks = ExitStack()
        self.hooks.enter_context(gate_steps(trainer, self._admits))
        start, end = (
            partial(self._safely, hook) for hook in (self.start_batch, self.finish_undoing)
        )
        self.hooks.enter_context(around_batches(trainer, start, end))
        clips = overrides(model, LightningModule, "configure_gradient_clipping")
        may_clip = trainer.gradient_clip_val or clips or not model.automatic_optimization
        if may_clip and not trainer.strategy.handles_gradient_accumulation:  # within its step
            self.hooks.enter_context(
                watch_clipping(trainer, partial(self._safely, self._note_clipping))
            )

    def _safely(self, hook: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self._guard._is_off else hook(*args)
        except Exception as error:
            self._guard._turn_off(self._trainer, error)
            return None

    def _list_buffers(self) -> None:
        """Walk the model, which is too slow to do on every step."""
        self._buffers = Snapshot(filter(None, (registries(m)[2] for m in self._model.modules())))
        self._finite_buffers = finite_buffers(self._model)
        self._carried = Carried(self._model)

    def start_epoch(self) -> None:
        if self._model.automatic_optimization:  # a module can end an epoch inside a window
            self.window = None
        self._list_buffers()
        self.retake_carried()

    def retake_carried(self) -> None:
        """Keep what a validation or an epoch's end has changed from being undone with a window."""
        if self.window is not None:
            self._carried.take()

    def undo(self, window: GuardedWindow) -> None:
        """Undo a window now, attributes and all."""
        window.undo()
        self._carried.undoer()()

    def finish_undoing(self) -> None:
        """Put back a skipped step's attributes, which the hooks at its end still expect to find."""
        if self._undo_carried is not None:
            self._undo_carried()
            self._undo_carried = None

    def start_batch(self, batch: Any, index: int) -> None:
        if self.window is None:
            self.window = GuardedWindow(
                self._trainer, self._buffers, self._finite_buffers, self._flat
            )
            if not self.was_applied:
                mark_skipped(self._trainer, False)
            self.incident, self._fault, self._stepped, self.was_applied = None, None, [], True
            self._skips = False
            self._carried.take()
        self.window.add_batch(
            batch if self._sees_batches else None, index, self._random.before_batch()
        )

    def end_batch(self) -> bool:
        """Return whether that has closed the window."""
        self._random.after_batch()
        window, automatic = self.window, self._model.automatic_optimization
        if window is None or not (closes_window(self._trainer) if automatic else self._stepped):
            return False
        self.window, self._steps_in_last_window = None, len(self._stepped)
        if self._skips:
            window.undo()
            self._undo_carried = self._carried.undoer()
            self._model.zero_grad()
        elif self.was_applied:
            self.streak.end(window.batches[-1])
        if self._fault is not None and self.incident is None:
            self._explain(self._fault, window)
        self._tally.skipped += not self.was_applied
        self._tally.skipped_in_a_row = self._tally.skipped_in_a_row + 1 if self._skips else 0
        if 0 < self._tally.skipped_in_a_row <= _MOST_REWINDS_IN_A_ROW:
            window.rewind_random_state()
        return True

    @property
    def action(self) -> str | None:
        """What the guard was told to do about this window's fault, if it has one."""
        if self._fault is None:
            return None
        return self._guard.on_non_finite if self._fault.typical is None else self._guard.on_spike

    def _admits(self, optimizer: Optimizer) -> bool:
        """A guard that has failed admits every step, but for one that it had judged by then."""
        sums = self._sums(optimizer) if self._is_spread else None
        if self._guard._is_off or self.window is None:  # the Tuner's steps come without hooks
            return True
        self._stepped.append(optimizer)
        if not self._skips:
            self._safely(self._judge, self.window, optimizer, sums)
        if self._skips:  # on every rank, as other watchers go by it
            mark_skipped(self._trainer)
        return not self._skips

    def _sums(self, optimizer: Optimizer) -> list[float]:
        """Add up the ranks' shares. A roll call would slow every step, so one that failed comes."""
        own = self._safely(self.window.share, optimizer) if self.window else None
        if own is None:
            own = torch.zeros(SHARED, dtype=torch.float32)
        flagged = torch.nn.functional.pad(own.float(), (0, 1), value=float(self._guard._is_off))
        *sums, failures = sum_over_ranks(flagged, self._trainer).tolist()
        if failures and not self._guard._is_off:
            self._guard._turn_off(self._trainer, RankLeftError("see another rank's warning"))
        return sums

    def _judge(self, window: GuardedWindow, optimizer: Optimizer, sums: list[float] | None) -> None:
        reading = window.read(optimizer) if sums is None else window.read_sums(sums)
        which = self._number_of(optimizer)
        fault = self._tally.judge(which, reading, self._guard.spike_threshold)
        if optimizer in self._before_clipping:
            self._tally.note_clipping(which, self._before_clipping.pop(optimizer))
        if fault is not None and self._is_overflow(fault, reading, window):
            self.was_applied = False  # the scaler skips it, and lowers its scale
            return
        if fault is not None and (self._fault is None or fault.typical is None):
            self._fault = fault
            self._skips = self.action != "warn"
        if self._skips:
            self.was_applied = False
            window.undo()  # before any other callback copies a buffer
        elif not self._model.automatic_optimization:
            usual = self._steps_in_last_window or len(self._trainer.optimizers)
            if len(self._stepped) < max(usual, len(self._trainer.optimizers)):
                window.remember(optimizer)
        elif fault is not None:  # while the weights are still those that it ran with
            self._explain(fault, window)

    def _number_of(self, optimizer: Optimizer) -> int:
        optimizers = self._trainer.optimizers
        return optimizers.index(optimizer) if optimizer in optimizers else -1

    def _is_overflow(self, fault: Fault, reading: Reading, window: GuardedWindow) -> bool:
        if reading.scale is None or fault.measure != "norm" or fault.typical is not None:
            return False
        if not self._model.automatic_optimization or swaps_parameters(self._trainer):
            return reading.scale > 1  # the step cannot be run again from here
        return all(self._gather(overflows_only(window.batches, self._trainer)))

    def _note_clipping(self, optimizer: Optimizer) -> None:
        if self.window is None:
            return
        squares, automatic = self.window.squares(optimizer), self._model.automatic_optimization
        scale = unit_loss_scale(self._trainer)
        if scale is not None and (not automatic or unscales_in_step(optimizer)):
            squares = squares / scale.square()
        if automatic:
            self._tally.note_clipping(self._number_of(optimizer), squares)
        else:
            self._before_clipping[optimizer] = squares

    def _explain(self, fault: Fault, window: GuardedWindow) -> None:
        """Every rank looks into its own batches. The one with the best evidence tells."""
        trainer, gather = self._trainer, self._gather
        self._reruns += 1
        why_not = next(self._why_not_rerun(fault), None)
        own = investigate(fault, window.batches, trainer, why_not, self._carried.undoer())
        if fault.typical is None:
            own = replace(own, setting=vanished_eps(trainer.optimizers))
        folder = run_folder(trainer) if trainer.is_global_zero else None
        ranks = gather((own, folder))
        found = max((found for found, _ in ranks), key=lambda found: found.weight)
        incident = None
        if found.rank == trainer.global_rank:
            source = self._source(found.index, found.rows)
            step, skipped = current_step(trainer), self._skips
            incident = describe_incident(
                step, fault, found, skipped=skipped, ranks=trainer.world_size, source=source
            )
            incident = self._with_file(incident, window, str(ranks[0][1]))
        self.incident = next(filter(None, gather(incident)))
        self.cause = shared_cause(fault, found, skipped=self._skips)
        self.streak.add(found, window.batches)
        self._tally.saved += self.incident.path is not None

    def _why_not_rerun(self, fault: Fault) -> Iterator[str]:
        if swaps_parameters(self._trainer):
            yield "the model is sharded"
        if self._reruns > _MOST_RERUNS:
            yield f"only a fit's first {_MOST_RERUNS} incidents are run again"
        if not self._model.automatic_optimization and not self._skips and fault.typical is None:
            yield "the update has reached the weights"

    def _source(self, index: int | None, rows: list[int]) -> str | None:
        loader, *others = training_loaders(self._trainer)
        if index is None or not rows or others or not isinstance(loader, KnowsSources):
            return None
        return loader.source_of(index, rows)

    def _with_file(self, incident: Incident, window: GuardedWindow, folder: str) -> Incident:
        micro = next((m for m in window.batches if m.index == incident.batch_idx), None)
        is_full = self._tally.saved >= self._guard.max_saved_batches
        if micro is None or micro.batch is None or is_full or is_trial(self._trainer):
            return incident
        stem = f"{folder}/incidents/step_{incident.step}"
        if why_not := _saved.save(micro, incident, str(self._trainer.precision), stem):
            return replace(incident, message=f"{incident}\n  Not saved: {why_not}.")
        path = local_path(f"{stem}.pt") or f"{stem}.pt"
        return replace(incident, message=f"{incident}\n  Saved: {redact('', str(path))}", path=path)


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
      first 16 batches are probed, and then every 53rd.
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
