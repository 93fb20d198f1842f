"""A parser in which a class that is chosen gets its own defaults."""

from copy import deepcopy
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lightning_ext.cli._flags import settings_in


class Parser(LightningArgumentParser):
    """Keeps the default class's defaults from the class that replaces it.

    jsonargparse fills them in first, and then hands them on as if they had been typed. A
    ``SequenceRegressor`` would get the ``dropout`` of ``SequenceClassifier``.
    """

    def __init__(self, *args: Any, arguments: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._given = [(name, value) for name, value, _ in settings_in(arguments or [])]

    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        defaults: Namespace = super().get_defaults(*args, **kwargs)
        for action in self._actions:
            stated = action.default
            if isinstance(stated, dict | Namespace) and self._is_replaced(action.dest, stated):
                defaults[action.dest] = deepcopy(stated)
        return defaults

    def _is_replaced(self, flag: str, default: Any) -> bool:
        own = str(default.get("class_path")).rpartition(".")[2]
        return any(
            flag in (name, name.partition(".")[2])  # a file may have a section for each command
            and isinstance(value, str)
            and value.rpartition(".")[2] != own
            for name, value in self._given
        )
