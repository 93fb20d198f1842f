"""Which steps log, and how fast training goes between them."""

import time

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import logged_keys
from lightning_ext._lightning._private import current_step, logging_period


def fires(index: int, period: int | None) -> bool:
    """Say whether a step or epoch, counted from 0, is the last of a period."""
    return bool(period and (index + 1) % period == 0)


def is_logging_step(trainer: Trainer) -> bool:
    """Say whether Lightning logs on this step.

    Unlike Lightning's own test it ignores ``should_stop``, which ranks may disagree on.
    """
    return fires(current_step(trainer), logging_period(trainer))


class Throughput:
    """Unmasked elements per second, over all ranks, since the last read, without validation."""

    def __init__(self) -> None:
        self._elements: Tensor | float = 0.0
        self._seconds = 0.0
        self._since: float | None = None

    def restart(self) -> None:
        """Forget everything, and start the clock."""
        self._elements, self._seconds, self._since = 0.0, 0.0, time.perf_counter()

    def pause(self) -> None:
        """Stop the clock."""
        if self._since is not None:
            self._seconds, self._since = self._seconds + time.perf_counter() - self._since, None

    def resume(self) -> None:
        """Start it again."""
        self._since = time.perf_counter()

    def add(self, elements: Tensor) -> None:
        """Add a window's elements, for each loss, without reading them."""
        self._elements = self._elements + elements

    def read(self) -> dict[str, float]:
        """Return the scalar to log, and start again."""
        # Before the clock stops, because reading syncs with the device.
        elements = float(torch.as_tensor(self._elements).sum())
        self.pause()
        seconds = self._seconds
        self.restart()
        return {logged_keys.THROUGHPUT: elements / seconds} if seconds else {}
