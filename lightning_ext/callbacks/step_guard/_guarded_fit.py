"""What the guard does during one fit: judge each step, undo it, and learn why it was bad."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ext._core import (
    KnowsSources,
    RandomState,
    Snapshot,
    finite_buffers,
    local_path,
    overrides,
    redact,
    registries,
)
from lightning_ext._diagnosis import Fault, Incident, describe_incident, inquire, overflows_only
from lightning_ext._lightning import (
    closes_window,
    current_step,
    gate_steps,
    gather_for,
    is_trial,
    mark_skipped,
    swaps_parameters,
    training_loaders,
    unit_loss_scale,
    unscales_in_step,
    watch_clipping,
)
from lightning_ext.callbacks.step_guard import _saved
from lightning_ext.callbacks.step_guard._tally import Tally
from lightning_ext.callbacks.step_guard._window import GuardedWindow, Reading
from lightning_ext.writers import run_folder

if TYPE_CHECKING:
    from lightning_ext.callbacks.step_guard._callback import StepGuard

_MOST_INQUIRIES = 100
# A fault that comes from the random numbers themselves would return with them.
_MOST_REWINDS_IN_A_ROW = 3


class GuardedFit:
    """Stands before each optimizer step until ``hooks`` is closed.

    Attributes:
        window: The open one, if any.
        incident: What went wrong in the window that has just closed.
        came_with_batch: Whether that incident's NaN or inf was in its batch already.
        was_applied: Whether that window has changed the weights.
    """

    def __init__(self, guard: "StepGuard", tally: Tally, trainer: Trainer) -> None:
        self._guard, self._tally, self._trainer = guard, tally, trainer
        self._model = model = trainer.lightning_module
        self.window: GuardedWindow | None = None
        self.incident: Incident | None = None
        self.came_with_batch, self.was_applied = False, True
        self._fault: Fault | None = None
        self._stepped: list[Optimizer] = []  # in this window
        self._steps_in_last_window: int | None = None
        self._before_clipping: dict[Optimizer, Tensor] = {}
        self._inquiries = 0
        self._random = RandomState.now(trainer.strategy.root_device)
        self._list_buffers()
        self.hooks = ExitStack()
        self.hooks.enter_context(gate_steps(trainer, self._admits))
        clips = overrides(model, LightningModule, "configure_gradient_clipping")
        if trainer.gradient_clip_val or clips or not model.automatic_optimization:
            self.hooks.enter_context(watch_clipping(trainer, self._note_clipping))

    def _list_buffers(self) -> None:
        """Walk the model, which is too slow to do on every step."""
        self._buffers = Snapshot(filter(None, (registries(m)[2] for m in self._model.modules())))
        self._sound = finite_buffers(self._model)

    def start_epoch(self) -> None:
        if (
            self._model.automatic_optimization
        ):  # a module can end an epoch in the middle of a window
            self.window = None
        self._list_buffers()

    def start_batch(self, batch: Any, index: int) -> None:
        if self.window is None:
            self.window = GuardedWindow(self._trainer, self._buffers, self._sound, self._random)
            self.incident, self._fault, self._stepped, self.was_applied = None, None, [], True
            mark_skipped(self._trainer, False)
        self.window.add_batch(batch, index)
        self._random = self.window.random

    def end_batch(self) -> bool:
        """Return whether that has closed the window."""
        window, automatic = self.window, self._model.automatic_optimization
        if window is None or not (closes_window(self._trainer) if automatic else self._stepped):
            return False
        self.window, self._steps_in_last_window = None, len(self._stepped)
        if self._skips:
            window.undo()
            self._model.zero_grad()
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
        return self.action not in (None, "warn")

    def _admits(self, optimizer: Optimizer) -> bool:
        if (window := self.window) is None:  # the Tuner's steps come without hooks
            return True
        self._stepped.append(optimizer)
        if self._skips:
            return False
        reading, which = window.read(optimizer), self._number_of(optimizer)
        fault = self._tally.judge(which, reading, self._guard.spike_threshold)
        if optimizer in self._before_clipping:
            self._tally.note_clipping(which, self._before_clipping.pop(optimizer))
        if fault is not None and self._is_overflow(fault, reading, window):
            self.was_applied = False  # the scaler skips it, and lowers its scale
            return True
        if fault is not None and (self._fault is None or fault.typical is None):
            self._fault = fault
        if self._skips:
            self.was_applied = False
            mark_skipped(self._trainer)
            window.undo()  # before any other callback copies a buffer
            return False
        if not self._model.automatic_optimization:
            usual = self._steps_in_last_window or len(self._trainer.optimizers)
            if len(self._stepped) < max(usual, len(self._trainer.optimizers)):
                window.remember(optimizer)
        elif fault is not None:  # while the weights are still those that it ran with
            self._explain(fault, window)
        return True

    def _number_of(self, optimizer: Optimizer) -> int:
        return next((i for i, o in enumerate(self._trainer.optimizers) if o is optimizer), -1)

    def _is_overflow(self, fault: Fault, reading: Reading, window: GuardedWindow) -> bool:
        if reading.scale is None or fault.measure != "norm" or fault.typical is not None:
            return False
        if not self._model.automatic_optimization or swaps_parameters(self._trainer):
            return reading.scale > 1  # the step cannot be run again from here
        return all(gather_for(self._trainer)(overflows_only(window.batches, self._trainer)))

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
        trainer, gather = self._trainer, gather_for(self._trainer)
        self._inquiries += 1
        own = inquire(fault, window.batches, trainer, next(self._why_not_rerun(fault), None))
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
        self.came_with_batch = bool(found.fields)
        self._tally.saved += self.incident.path is not None

    def _why_not_rerun(self, fault: Fault) -> Iterator[str]:
        if swaps_parameters(self._trainer):
            yield "the model is sharded"
        if self._inquiries > _MOST_INQUIRIES:
            yield f"only a fit's first {_MOST_INQUIRIES} incidents are run again"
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
