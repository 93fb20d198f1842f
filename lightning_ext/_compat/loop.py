"""Make the fit loop go on from the very point at which a checkpoint was saved.

Left alone, Lightning passes over whatever was still due after the last batch: a validation run, a
plateau scheduler's step, the epoch's end, or the next one's start. With ``max_steps`` it also
counts an epoch twice. So the stored counters are rounded up to the end of the batch or epoch, and
the rest of that batch or epoch is run here.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor


class Position(Enum):
    """Where the loop was."""

    INSIDE_STEP = auto()
    BEFORE_VALIDATION = auto()  # after a batch, whether or not a validation run is due
    AFTER_VALIDATION = auto()
    BETWEEN_BATCHES = auto()
    AT_EPOCH_END = auto()
    BETWEEN_EPOCHS = auto()
    AFTER_SHORTENED_EPOCH = auto()  # by max_steps or should_stop, with a loader that cannot resume

    @property
    def is_inside_epoch(self) -> bool:
        """Whether the loop takes up the same epoch, after a whole batch."""
        return self in (self.BEFORE_VALIDATION, self.AFTER_VALIDATION, self.BETWEEN_BATCHES)


def unsaved_loop_state(trainer: Trainer, *, inside_validation: bool) -> dict[str, Any]:
    """Return what Lightning leaves out of a checkpoint, but needs to go on."""
    loop, so_far = trainer.fit_loop, dict(_epoch_values_so_far(trainer))
    latest = trainer._logger_connector._callback_metrics | so_far
    return {
        "validating": trainer.validating,
        "inside_validation": inside_validation,
        "stopping": bool(trainer.should_stop),
        "unfinished": list(so_far),
        "loader_epoch": loop._last_train_dl_reload_epoch,
        "monitored": {
            name: value.detach().cpu().clone()
            for name, value in latest.items()
            if value.isfinite().all()
        },
    }


def _epoch_values_so_far(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """Yield what a step has logged with ``on_epoch=True``, which an epoch's end may monitor."""
    for result in trainer.fit_loop.epoch_loop._results.values():
        meta = result.meta
        if meta.on_epoch and result.is_tensor and not result.has_reset and "epoch" not in meta.fx:
            value = (
                result.value / result.cumulated_batch_size
                if meta.is_mean_reduction
                else result.value
            )
            yield from ((name, value) for name in {meta.name, meta.forked_name(False)})


def round_counters(checkpoint: dict[str, Any], unsaved: dict[str, Any]) -> Position:
    """Round a checkpoint's counters in place, before Lightning reads them. Return where it was."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    position = _position(loop, unsaved)
    if position in (Position.INSIDE_STEP, Position.AFTER_SHORTENED_EPOCH):
        return position
    shortened = (
        position.is_inside_epoch and epochs["total"]["started"] == epochs["total"]["processed"]
    )
    for scope in ("total", "current"):
        done = epochs[scope]["processed"] - (shortened and position is Position.BETWEEN_BATCHES)
        begun = done + position.is_inside_epoch
        epochs[scope].update(ready=begun, started=begun, processed=done, completed=done)
        batches[scope]["completed"] = batches[scope]["processed"]
    return position


def _position(loop: dict[str, Any], unsaved: dict[str, Any]) -> Position:
    epoch, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    batch = batches["current"]
    if batch["ready"] > batch["processed"]:
        return Position.INSIDE_STEP
    if epoch["started"] > epoch["processed"]:
        if batch["processed"] > batch["completed"] or unsaved.get("inside_validation"):
            return Position.BEFORE_VALIDATION
        # Where ModelCheckpoint saves, if the checkpoint does not say.
        validating = unsaved.get("validating", True)
        return Position.AFTER_VALIDATION if validating else Position.BETWEEN_BATCHES
    if batch["ready"] and not batches["is_last_batch"]:
        resumable = "combined_loader" in loop["state_dict"]
        return Position.BETWEEN_BATCHES if resumable else Position.AFTER_SHORTENED_EPOCH
    return (
        Position.AT_EPOCH_END
        if epoch["processed"] > epoch["completed"]
        else Position.BETWEEN_EPOCHS
    )


def go_on_from(position: Position, unsaved: dict[str, Any], trainer: Trainer) -> None:
    """Call it before the first epoch, with what `round_counters` returned and took."""
    loop: Any = trainer.fit_loop
    trainer._logger_connector._callback_metrics.update(unsaved.get("monitored", {}))
    loop._last_train_dl_reload_epoch = unsaved.get("loader_epoch", loop._last_train_dl_reload_epoch)
    if position.is_inside_epoch:
        # By then Lightning has kept the counters and the loader's place, as only a restart does.
        loop.epoch_loop.on_run_start = partial(_finish_batch, position, loop)
    elif position in (Position.AT_EPOCH_END, Position.BETWEEN_EPOCHS):
        _end_restart(loop)
        loop._combined_loader_states_to_load = []
        if position is Position.AT_EPOCH_END and unsaved:
            loop.epoch_progress.current.completed -= 1  # a scheduler's frequency goes by it
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop.epoch_progress.current.completed += 1


def _finish_batch(position: Position, loop: Any, fetcher: Any) -> None:
    batches = loop.epoch_loop
    del batches.on_run_start
    batches.on_run_start(fetcher)
    _end_restart(loop)
    if position is not Position.BETWEEN_BATCHES:
        batches._skip_next_val = position is Position.AFTER_VALIDATION
        batches.on_advance_end(fetcher)


def _end_restart(loop: Any) -> None:
    loop.epoch_loop.restarting = False
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def stop_as_on_sigterm(trainer: Trainer) -> None:
    """Have Lightning raise its ``SIGTERMException`` between two batches, or two epochs."""
    trainer._signal_connector.received_sigterm = True
