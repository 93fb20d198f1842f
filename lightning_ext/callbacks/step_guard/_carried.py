"""What a step leaves behind in attributes and metrics, which a skipped step must not."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ext._utils.state import Snapshot, refill
from lightning_ext.callbacks._tracing._reach import is_users

# This runs before every step, so it leaves out what is large enough to be data.
_MOST_ENTRIES, _MOST_SEARCHED, _MOST_BYTES, _DEEPEST = 1024, 16, 2**20, 3

_CONTAINERS = {list, dict, set, deque, defaultdict, OrderedDict, Counter}
_PLAIN = {int, float, bool, str, type(None)}
_ABSENT = object()


class Carried:
    """The attributes of the user's own modules, what those hold, and the metrics' states."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._metrics = [module for module in modules if isinstance(module, Metric)]
        own = (m for m in modules if m is model or is_users(type(m).__module__))
        self._lightnings = frozenset(vars(LightningModule())) | {"_hparams", "_hparams_initial"}
        self._own = [self._listed(vars(m)) for m in own if not isinstance(m, Metric)]
        self._before: list[tuple[Any, Any]] = []
        self._values: list[object] = []
        self._snapshot = Snapshot([], [])

    def _listed(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], int, set[str]]:
        return attributes, len(attributes), attributes.keys() - self._lightnings

    def take(self) -> None:
        """Note it all as it is now."""
        self._before, self._values = [], []
        for at, (attributes, size, names) in enumerate(self._own):
            self._before.append((attributes, attributes.copy()))
            if len(attributes) != size:  # it has gained or lost one
                _, _, names = self._own[at] = self._listed(attributes)
            if names:
                self._search(map(attributes.get, names), _DEEPEST)
        for metric in self._metrics:
            self._before.append((vars(metric), vars(metric).copy()))
            for state in metric.metric_state.values():
                if isinstance(state, list):
                    self._before.append((state, len(state)))
                else:
                    self._values.append(state)
        self._snapshot.retake(self._values)

    def _search(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if (kind := type(value)) in _PLAIN:
                continue
            if isinstance(value, Tensor | np.ndarray):
                if not isinstance(value, nn.Parameter) and _is_small(value):
                    self._values.append(value)
                continue
            if kind is SimpleNamespace or (is_users(kind.__module__) and _is_record(value)):
                value, kind = vars(value), dict
            if kind in _CONTAINERS and len(value) <= _MOST_ENTRIES:
                self._before.append((value, value.copy()))
            elif kind is list:
                self._before.append((value, len(value)))
            has_parts = kind in _CONTAINERS or isinstance(value, tuple)
            if has_parts and depth and len(value) <= _MOST_SEARCHED:
                self._search(value.values() if isinstance(value, dict) else value, depth - 1)

    def undoer(self) -> Callable[[], None]:
        """Return what undoes the changes up to now, except where other code has made more since."""
        steps: list[Callable[[], None]] = [self._snapshot.restore]
        for holder, before in self._before:
            if isinstance(holder, dict):
                for key in (holder.keys() | before.keys()) - self._lightnings:
                    if (old := before.get(key, _ABSENT)) is not (new := holder.get(key, _ABSENT)):
                        steps.append(partial(_undo_entry, holder, key, old, new))
            else:
                old = holder[:before] if isinstance(before, int) else before
                steps.append(partial(_undo_items, holder, old, list(holder)))

        def undo() -> None:
            for step in steps:
                step()

        return undo


def _is_small(value: Any) -> bool:
    size: int = value.size if isinstance(value, np.ndarray) else value.numel()
    return bool(size * value.itemsize <= _MOST_BYTES)


def _is_record(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, nn.Module | type)


def _undo_entry(holder: dict[Any, Any], key: object, old: object, new: object) -> None:
    if holder.get(key, _ABSENT) is new:
        holder[key] = old
        if old is _ABSENT:
            del holder[key]


def _undo_items(holder: Any, old: Any, new: list[Any]) -> None:
    if list(map(id, holder)) == list(map(id, new)):
        refill(holder, old)
