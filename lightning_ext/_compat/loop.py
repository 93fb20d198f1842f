"""Make the fit loop go on from the very point at which a checkpoint was saved.

Left alone, Lightning passes over whatever was still due after the last batch: a validation run, a
plateau scheduler's step, the epoch's end, or the next one's start. With ``max_steps`` it also
counts an epoch twice. So the stored counters are rounded up to the end of the batch or epoch, and
the rest of that batch or epoch is run here.
"""

import warnings
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._compat.torch import forget_workers

RESUME_KEY = "lightning_ext_resume"
"""Where a checkpoint holds what Lightning leaves out."""


class Position(Enum):
    """Where the loop was."""

    INSIDE_STEP = auto()
    BEFORE_VALIDATION = auto()  # after a batch, whether or not a validation run is due
    AFTER_VALIDATION = auto()
    BETWEEN_BATCHES = auto()
    AT_EPOCH_END = auto()
    BETWEEN_EPOCHS = auto()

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
    if position is Position.INSIDE_STEP:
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
    if batch["ready"] and not batches["is_last_batch"]:  # max_steps or should_stop ended the epoch
        return Position.BETWEEN_BATCHES
    return (
        Position.AT_EPOCH_END
        if epoch["processed"] > epoch["completed"]
        else Position.BETWEEN_EPOCHS
    )


def epochs_trained(checkpoint: dict[str, Any]) -> int:
    """Return the number of a checkpoint's epochs that have no batch and no validation to come."""
    loop = checkpoint["loops"]["fit_loop"]
    position = _position(loop, checkpoint.get(RESUME_KEY, {}).get("loop", {}))
    is_over = loop["epoch_loop.batch_progress"]["is_last_batch"] and position not in (
        Position.INSIDE_STEP,
        Position.BEFORE_VALIDATION,
    )
    started: int = loop["epoch_progress"]["total"]["started"]
    return started if is_over else max(started - 1, 0)


def go_on_from(
    position: Position, unsaved: dict[str, Any], trainer: Trainer, replay: Callable[[], None] | None
) -> None:
    """Call it before the first epoch, with what `round_counters` returned and took.

    ``replay`` brings loaders without a state to their place. It is called once their samplers know
    the epoch.
    """
    loop: Any = trainer.fit_loop
    trainer._logger_connector._callback_metrics.update(unsaved.get("monitored", {}))
    loop._last_train_dl_reload_epoch = unsaved.get("loader_epoch", loop._last_train_dl_reload_epoch)
    if position.is_inside_epoch:
        # By then Lightning has kept the counters and the loader's place, as only a restart does.
        start = loop.epoch_loop.on_run_start
        loop.epoch_loop.on_run_start = partial(_finish_batch, position, loop, start, replay)
        loop.epoch_loop.reset = partial(_reset_quietly, loop.epoch_loop)
    elif position in (Position.AT_EPOCH_END, Position.BETWEEN_EPOCHS):
        _end_restart(loop)
        loop._combined_loader_states_to_load = []
        if position is Position.AT_EPOCH_END and unsaved:
            loop.epoch_progress.current.completed -= 1  # a scheduler's frequency goes by it
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop.epoch_progress.current.completed += 1


def _reset_quietly(batches: Any) -> None:
    del batches.reset
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        batches.reset()


def _finish_batch(position: Position, loop: Any, start: Any, replay: Any, fetcher: Any) -> None:
    batches = loop.epoch_loop
    batches.on_run_start = start
    if replay is not None:
        replay()
    type(batches).on_run_start(batches, fetcher)  # which is no start of an epoch, to be watched
    _end_restart(loop)
    if position is not Position.BETWEEN_BATCHES:
        batches._skip_next_val = position is Position.AFTER_VALIDATION
        batches.on_advance_end(fetcher)


def _end_restart(loop: Any) -> None:
    loop.epoch_loop.restarting = False
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def watch_epoch_starts(trainer: Trainer, note: Callable[[str], None]) -> None:
    """Call ``note`` just before the loaders draw an epoch's order, with the moment's name.

    ``"first_iterator"`` is before they first make an iterator, ``"iterator"`` before each later
    one, and ``"first_batch"`` before each epoch's first batch.
    """
    loop: Any = trainer.fit_loop
    loop._load_combined_loader_states = partial(_before_first_iterator, loop, note)
    loop.epoch_loop.on_run_start = partial(_start_epoch, loop.epoch_loop, note)


def _before_first_iterator(loop: Any, note: Callable[[str], None]) -> None:
    type(loop)._load_combined_loader_states(loop)
    note("first_iterator")


def _start_epoch(batches: Any, note: Callable[[str], None], fetcher: Any) -> None:
    trainer = batches.trainer
    is_resuming = getattr(trainer.fit_loop, "is_resuming", False)  # pytorch_lightning 2.5 has none
    if trainer.current_epoch and not is_resuming and not batches.restarting:
        note("iterator")
    type(batches).on_run_start(batches, fetcher)
    note("first_batch")


def start_loaders(trainer: Trainer, *, with_new_workers: bool) -> Iterator[Any]:
    """Start the loaders again. What is taken from the result, the loop neither sees nor counts."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    for loader in fetcher.combined_loader.flattened if with_new_workers else ():
        forget_workers(loader)
    iter(fetcher)
    return fetcher.iterator  # type: ignore[no-any-return]


def batches_if_short(trainer: Trainer) -> int | None:
    """At an epoch's end, return how many batches the loader gave, if its length said more."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    is_short = fetcher.done and fetcher.length is not None and fetcher.fetched < fetcher.length
    return fetcher.fetched if is_short else None


def stop_as_on_sigterm(trainer: Trainer) -> None:
    """Have Lightning raise its ``SIGTERMException`` between two batches, or two epochs."""
    trainer._signal_connector.received_sigterm = True
