"""A fault inside a watcher turns that watcher off, and leaves the fit alone."""

import logging
import signal
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ext._compat.lightning import callbacks_of
from lightning_ext._compat.namespaces import Callback
from lightning_ext._training.ranks import gather_for
from lightning_ext._utils.errors import InputError
from lightning_ext.callbacks._meetings import ENDED, Meetings, RankLeftError
from lightning_ext.stats import Gather

logger = logging.getLogger(__name__)

_OURS = ("lightning", "lightning_ext")
_STEP_HOOKS = (
    *("on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)
_BATCH_HOOKS = (
    *("on_train_batch_start", *_STEP_HOOKS),
    *("on_validation_batch_start", "on_validation_batch_end"),
)


class RequestedError(RuntimeError):
    """The base of the errors that a watcher was asked to raise."""


class Watcher(Callback):
    """The base of `default_callbacks`. It guards the hooks of this package's subclasses."""

    _is_off = _can_mute = _stays_attached = False
    _hears_step = True
    _meetings: Meetings | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("lightning_ext."):
            for name, hook in list(vars(cls).items()):
                if name.startswith("on_") and callable(hook):
                    setattr(cls, name, _guarded(hook))

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._is_off, self._hears_step = False, True
        self._meetings = Meetings(trainer) if self._may_meet(trainer) else None
        self._can_mute = self in callbacks_of(trainer)  # a wrapper would call a muted hook
        for hook in _BATCH_HOOKS:
            self._listen(hook, self._has(hook))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._detach()
        if self._meetings is not None:
            with suppress(RuntimeError):  # the store may have ended with another rank
                self._meetings.leave()

    def _may_meet(self, trainer: Trainer) -> bool:
        return trainer.world_size > 1

    def _gather(self, trainer: Trainer) -> Gather:
        """Return what collects a value from each rank, or raises if one of them has failed."""
        meetings = self._meetings
        return gather_for(trainer) if meetings is None else partial(meetings.gather, trainer)

    def _agree(self, trainer: Trainer) -> None:
        """Go on only if every rank does, as before the fit is ended."""
        self._gather(trainer)(None)

    def _listen(self, hook: str, is_wanted: bool) -> None:
        """Mute a hook, or unmute it. Lightning spends microseconds on an empty one, but no None."""
        if not is_wanted and self._can_mute:
            if getattr(type(self), hook).__module__.partition(".")[0] in _OURS:
                vars(self).setdefault(hook, None)
        elif vars(self).get(hook, False) is None:
            del vars(self)[hook]

    def _listen_in_step(self, is_wanted: bool) -> None:
        """Mute or unmute the hooks that follow a training batch's start."""
        if is_wanted != self._hears_step:
            self._hears_step = is_wanted
            for hook in _STEP_HOOKS:
                self._listen(hook, is_wanted and self._has(hook))

    def _has(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Callback, hook)

    def _detach(self) -> None:
        """Let go of the running fit."""

    def _turn_off(self, trainer: Trainer, error: Exception) -> None:
        """Raise instead if the error is meant for the user, or other ranks would wait for ever."""
        is_meant = isinstance(error, RequestedError | InputError | Warning)
        meetings = self._meetings
        can_leave = not self._may_meet(trainer) if meetings is None else meetings.can_leave
        if is_meant or _is_from_signal(error) or not can_leave:
            raise error
        self._is_off = True
        if meetings is not None:
            meetings.leave(error)
        if not self._stays_attached:
            with suppress(Exception):
                self._detach()
        if not isinstance(error, RankLeftError) or (trainer.is_global_zero and str(error) != ENDED):
            _warn_of_failure(type(self).__name__, error)

    def _note_failure(self, error: Exception) -> None:
        """Say that a part is off, which no other rank waits for."""
        if _is_from_signal(error):
            raise error
        _warn_of_failure(f"A part of {type(self).__name__}", error)


def _warn_of_failure(name: str, error: Exception) -> None:
    logger.debug("A watcher has failed.", exc_info=error)
    warnings.warn(
        f"{name} has failed, and is off for the rest of this fit, which goes on: "
        f"{type(error).__name__}: {error}",
        stacklevel=3,
    )


def _guarded(hook: Callable[..., None]) -> Callable[..., None]:
    @wraps(hook)
    def guarded(self: Watcher, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not self._is_off:
            try:
                hook(self, trainer, *args, **kwargs)
            except Exception as error:
                self._turn_off(trainer, error)

    return guarded


def _is_from_signal(error: Exception) -> bool:
    """A signal's handler raises from within whatever happens to be running."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(f, "__code__", None) for h in handlers for f in (h, type(h).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
