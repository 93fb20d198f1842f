"""Let a watcher's ranks exchange values, though any of them may drop out.

A collective operation waits for ever if one rank never comes, or is matched with that rank's next
one. So a roll is called first, in the process group's store. A rank that drops out leaves a note
there, which the others find whenever they reach their next meeting.
"""

import pickle
import uuid
from typing import Any

from lightning.pytorch import Trainer

from lightning_ext._compat.torch import default_store
from lightning_ext._training.ranks import gather_all, gather_for
from lightning_ext.stats import alone

ENDED = "another rank's fit has ended"


class RankLeftError(RuntimeError):
    """The same watcher has failed on another rank."""


class Meetings:
    """One watcher's, in one run. Every rank makes it at the same point.

    Attributes:
        can_leave: Whether this rank can drop out, and leave no other waiting.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._rank, self._ranks, self._held = trainer.global_rank, trainer.world_size, 0
        self.can_leave = default_store() is not None
        # A store can outlast a run, even a restart of the job.
        self._name = gather_all(f"lightning_ext/{uuid.uuid4().hex}")[0]

    def gather(self, trainer: Trainer, value: Any) -> list[Any]:
        """Return every rank's picklable ``value``, or raise `RankLeftError`."""
        if gather_for(trainer) is alone or (store := default_store()) is None:
            return [value]
        sent = pickle.dumps(value)
        self.can_leave = False  # a failure of the connection itself is the fit's
        note = self._call_roll(store)
        received = [] if note else gather_all(sent)
        self.can_leave = True
        if note:
            raise RankLeftError(note)
        return list(map(pickle.loads, received))

    def leave(self, error: Exception | None = None) -> None:
        """Tell the other ranks that this one will not come again: for a fault, or as `ENDED`."""
        is_news = self.can_leave and not isinstance(error, RankLeftError)
        if is_news and (store := default_store()) is not None:
            note = f"rank {self._rank} had {type(error).__name__}: {error}" if error else ENDED
            store.set(f"{self._name}/{self._held + 1}", note.encode(errors="replace")[:1000])

    def _call_roll(self, store: Any) -> str:
        """Wait until all are here, or one has left, and return that one's note."""
        key = f"{self._name}/{self._held + 1}"
        if store.add(self._name, 1) == self._ranks * (self._held + 1):
            store.delete_key(f"{self._name}/{self._held}")
            store.set(key, "")
        note: str = store.get(key).decode(errors="replace")
        self._held += not note
        return note
