"""Where ``summary`` calls put their values, and which recorders are listening."""

from collections import defaultdict
from contextvars import ContextVar
from typing import Any

import torch

from lightning_ext._core import inside_backward, inside_transform, is_rehearsing
from lightning_ext.stats import Averages, Number, Pool, Scale

DEFAULT_COLLECTION = "default"

_LISTENING: ContextVar[tuple["Recorder", ...]] = ContextVar("summary_recorders", default=())


class Recording:
    """Everything that one sampled step recorded, by name."""

    def __init__(self) -> None:
        self.scalars: defaultdict[str, list[tuple[Number, Number]]] = defaultdict(list)
        self.histograms: defaultdict[tuple[int, Scale], Pool] = defaultdict(Pool)
        self.statistics: defaultdict[tuple[str, ...], Pool] = defaultdict(Pool)
        self.images: defaultdict[str, list[Any]] = defaultdict(list)
        self.texts: list[tuple[str, str]] = []


class Recorder:
    """One collector's ear: moving averages on every step, and all else while it is recording."""

    def __init__(self, collection: str, averages: Averages) -> None:
        self.collection, self.averages = collection, averages
        self.step = 0
        self.recording: Recording | None = None

    def listen(self) -> None:
        """Record this thread's calls, until ``stop``."""
        if self not in (listening := _LISTENING.get()):
            _LISTENING.set((*listening, self))

    def stop(self) -> None:
        """Stop recording. What was recorded stays."""
        _LISTENING.set(tuple(other for other in _LISTENING.get() if other is not self))


def can_record() -> bool:
    """Say whether a tensor met here is a real one, from a forward pass made for the first time.

    A forward pass during a backward pass is activation checkpointing's repeat, and a tensor under
    ``vmap`` or ``grad`` cannot outlive that call.
    """
    return not (
        torch.compiler.is_compiling() or inside_backward() or inside_transform() or is_rehearsing()
    )


def recorders(collection: str) -> list[Recorder]:
    """Return the recorders that should get a call made here and now."""
    if not can_record():  # first, because a compiler cannot trace the reading of a ContextVar
        return []
    return [recorder for recorder in _LISTENING.get() if recorder.collection == collection]


def recordings(collection: str) -> list[Recording]:
    """Return the recordings that want a call made here and now."""
    return [r.recording for r in recorders(collection) if r.recording is not None]
