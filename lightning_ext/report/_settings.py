"""Read a run's YAML files as text, without building anything that they name."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from lightning_ext._core import redact
from lightning_ext.writers import SETUP_FILE

SETTINGS_FILES = ("config.yaml", "hparams.yaml", SETUP_FILE)
USED = "used"
"""The group of what the fit really had, whatever was asked for."""

Settings = dict[str, dict[str, str]]

_MOST_ROWS = 1000
_ORDER = {"model": 0, "data": 1, "general": 3, "hyperparameters": 4, "callbacks": 5}


def read_settings(folder: Path, optimizer: Mapping[str, Any]) -> Settings:
    """Return groups of settings, without unset options and with secrets hidden.

    Args:
        folder: The run's.
        optimizer: Settings from a checkpoint, which stand in if the run recorded none.
    """
    groups: Settings = defaultdict(dict)
    for file in SETTINGS_FILES:
        try:
            root = yaml.compose((folder / file).read_bytes(), yaml.SafeLoader)
        except (OSError, yaml.YAMLError):
            continue
        for path, value in islice(_leaves(root, (), ()), _MOST_ROWS) if root else ():
            if file == "hparams.yaml":
                group = "hyperparameters"
            elif len(path) > 1 and (file != SETUP_FILE or path[0] == "callbacks"):
                group, path = path[0], path[1:]
            else:
                group = USED if file == SETUP_FILE else "general"
            name = ".".join(path).removesuffix(".class_path").replace("class_path", "class")
            groups[group][name] = redact(name, value)
    if optimizer and not any(name.startswith("learning_rate") for name in groups[USED]):
        groups[USED] |= {str(name): str(value) for name, value in optimizer.items()}
    names = sorted(filter(groups.get, groups), key=lambda name: _ORDER.get(name, 2))
    return {name: groups[name] for name in names}


def folded(settings: Settings) -> tuple[Settings, Settings]:
    """Return the groups to show, and those to fold away: the Trainer's defaults, and callbacks."""
    defaults = {
        name: str(parameter.default).lower()
        for name, parameter in inspect.signature(Trainer).parameters.items()
    }
    trainer = settings.get("trainer", {})
    untouched = {name: v for name, v in trainer.items() if defaults.get(name) == v.lower()}
    changed = {name: value for name, value in trainer.items() if name not in untouched}
    shown = settings | {"trainer": changed, "callbacks": {}, USED: {}}
    hidden = {"Trainer defaults": untouched, "callbacks": settings.get("callbacks", {})}
    return {g: rows for g, rows in shown.items() if rows}, {g: r for g, r in hidden.items() if r}


def _leaves(
    node: yaml.Node, path: tuple[str, ...], parents: tuple[yaml.Node, ...]
) -> Iterator[tuple[tuple[str, ...], str]]:
    if node in parents:  # an object that refers to itself
        return
    if "python/object" in node.tag and path and not node.tag.endswith(("Dict", "Namespace")):
        yield path, node.tag.rpartition(":")[2]
    elif isinstance(node, yaml.ScalarNode):
        if not node.tag.endswith(":null"):
            yield path, node.value or node.tag.partition("python/name:")[2]
    elif isinstance(node, yaml.MappingNode):
        for key, child in node.value:
            if not str(key.value).startswith("_"):
                inner = path if key.value == "init_args" else (*path, str(key.value))
                yield from _leaves(child, inner, (*parents, node))
    elif all(isinstance(child, yaml.ScalarNode) for child in node.value):
        yield path, f"[{', '.join(child.value for child in node.value)}]"
    else:
        for index, child in enumerate(node.value):
            yield from _leaves(child, (*path, str(index)), (*parents, node))
