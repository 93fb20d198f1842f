"""See a window's later batches before its first backward pass, unnoticed by the training loop."""

import copy
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._compat.lightning import batch_index
from lightning_ext._utils.batches import copy_of, fields_of


class _Waiting(NamedTuple):
    item: Any  # the batch, with its indices
    done: bool  # whether it is the epoch's last
    loader_states: list[Any]  # as they were before it was read


class _LookAhead:
    """Stands between the training loop and its fetcher, and holds the batches that were seen."""

    def __init__(self, fetcher: Any, loader_states: Callable[[], list[Any]]) -> None:
        self.waiting: deque[_Waiting] = deque()
        self.on_fetch: Callable[[Any], int] | None = None
        self._most_intact = 0  # how far it has read ahead without the loader reusing a buffer
        self._reuses_buffers = False
        self._fetcher, self._fetch = fetcher, type(fetcher).__next__
        self._loader_states = loader_states
        # The running loop holds on to the fetcher, so it cannot be replaced, but its class can.
        fetcher.look_ahead, fetcher.__class__ = self, _reading_ahead(fetcher.__class__)

    def next(self) -> Any:
        """Return what the fetcher would have, and leave it in the state that it would be in."""
        was_waiting = bool(self.waiting)
        if was_waiting:
            item, self._fetcher.done, _ = self.waiting.popleft()
        else:
            item = self._fetch(self._fetcher)
        count = 0 if self.on_fetch is None else self.on_fetch(item[0])
        if was_waiting or not count:
            return item
        if self._reuses_buffers or count > self._most_intact:
            return self._peek_with_copies(item, count)
        self.peek(count)
        return item

    def _peek_with_copies(self, first: Any, count: int) -> Any:
        """Read ahead, and hand out copies if the loader has written over its earlier batches."""
        copies = [copy_of(first)]
        while len(copies) <= count and len(self.peek(len(copies))) == len(copies):
            copies.append(copy_of(self.waiting[-1].item))
        originals = [first, *(waiting.item for waiting in self.waiting)]
        if not self._reuses_buffers and all(map(_same, _arrays(originals), _arrays(copies))):
            self._most_intact = count
            return first
        self._reuses_buffers = True
        pairs = zip(self.waiting, copies[1:], strict=True)
        self.waiting = deque(waiting._replace(item=item) for waiting, item in pairs)
        return copies[0]

    def peek(self, count: int) -> list[Any]:
        """Return up to ``count`` of the next batches, which stay the next."""
        fetcher, done = self._fetcher, self._fetcher.done
        fetcher.done = self.waiting[-1].done if self.waiting else done
        try:
            while len(self.waiting) < count and not fetcher.done:
                states = copy.deepcopy(self._loader_states())
                self.waiting.append(_Waiting(self._fetch(fetcher), fetcher.done, states))
        except StopIteration:  # a loader that is shorter than it says
            pass
        finally:
            fetcher.done = done
        return [waiting.item[0] for waiting in self.waiting][:count]


def _arrays(items: Any) -> list[Any]:
    return [field for field in fields_of(items).values() if isinstance(field, Tensor | np.ndarray)]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if first.layout != torch.strided or first.is_nested or first.is_meta:
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


@cache
def _reading_ahead(base: Any) -> type:
    class Fetcher(base):  # type: ignore[misc]
        def __next__(self) -> Any:
            return self.look_ahead.next()

        def reset(self) -> None:
            super().reset()
            self.look_ahead.waiting.clear()

    return Fetcher


def _look_ahead(trainer: Trainer) -> _LookAhead | None:
    """Return the training fetcher's, unless ``training_step`` fetches its own batches."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if not hasattr(fetcher, "prefetch_batches"):
        return None
    found = getattr(fetcher, "look_ahead", None)
    return found or _LookAhead(fetcher, fetcher.combined_loader._state_dicts)


def can_read_ahead(trainer: Trainer) -> bool:
    """Say whether Lightning fetches the batches, and not a step that takes ``dataloader_iter``."""
    return _look_ahead(trainer) is not None


def rest_of_window(trainer: Trainer) -> list[Any]:
    """Return the batches after the running one in its window, as the loader gives them."""
    ahead = _look_ahead(trainer)
    return [] if ahead is None else ahead.peek(_batches_after(batch_index(trainer), trainer))


def watch_fetches(trainer: Trainer, on_fetch: Callable[[Any], bool]) -> None:
    """Show each training batch to a function just before the loop takes it, still on the CPU.

    If that returns ``True``, the rest of the window is read at once, before the batch is used.
    That is the only safe time for a loader that refills one buffer.
    """

    def count(batch: Any) -> int:
        return _batches_after(batch_index(trainer) + 1, trainer) if on_fetch(batch) else 0

    if (ahead := _look_ahead(trainer)) is not None:
        ahead.on_fetch = count


def _batches_after(index: int, trainer: Trainer) -> int:
    size = trainer.accumulate_grad_batches
    return max(int(min(size - 1 - index % size, trainer.num_training_batches - 1 - index)), 0)


def rewind_loaders(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint's loaders resume at the first batch that was only looked at."""
    ahead = getattr(trainer.fit_loop._data_fetcher, "look_ahead", None)
    if ahead is not None and ahead.waiting and ahead.waiting[0].loader_states:
        state = checkpoint["loops"]["fit_loop"]["state_dict"]
        state["combined_loader"] = ahead.waiting[0].loader_states


def restore_loaders(trainer: Trainer) -> None:
    """Give stateful loaders their checkpoint's state, if Lightning has not.

    It forgets to when they were made before the checkpoint was restored, which asking for
    ``estimated_stepping_batches`` in ``configure_optimizers`` brings about.
    """
    loop = trainer.fit_loop
    if loop._combined_loader_states_to_load and loop._data_fetcher is not None:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
