"""Stand before each optimizer step of one fit: judge it, undo a bad one, and explain it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._compat.hooks import (
    around_batches,
    gate_steps,
    mark_skipped,
    takes_iterator,
    watch_clipping,
)
from lightning_ext._compat.lightning import (
    closes_window,
    current_step,
    is_trial,
    swaps_parameters,
    training_loaders,
    unit_loss_scale,
    unscales_in_step,
)
from lightning_ext._compat.sharding import flat_shards
from lightning_ext._compat.torch import registries
from lightning_ext._training.ranks import sum_over_ranks
from lightning_ext._utils.arguments import overrides
from lightning_ext._utils.batches import KnowsSources
from lightning_ext._utils.files import local_path
from lightning_ext._utils.redaction import redact
from lightning_ext._utils.state import Snapshot, finite_buffers
from lightning_ext.callbacks._meetings import RankLeftError
from lightning_ext.callbacks.step_guard import _saved
from lightning_ext.callbacks.step_guard._carried import Carried
from lightning_ext.callbacks.step_guard._incident import (
    Fault,
    Incident,
    describe_incident,
    investigate,
    overflows_only,
    shared_cause,
    vanished_eps,
)
from lightning_ext.callbacks.step_guard._streak import Streak
from lightning_ext.callbacks.step_guard._window import (
    SHARED,
    GuardedWindow,
    RandomReader,
    Reading,
    Tally,
)
from lightning_ext.writers import run_folder

if TYPE_CHECKING:
    from lightning_ext.callbacks.step_guard._callback import StepGuard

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

    @property
    def _skips(self) -> bool:
        return self._fault is not None and self.action != "warn"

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
