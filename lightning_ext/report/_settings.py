"""Read a run's YAML files as text, without building anything that they name."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import yaml

from lightning_ext._core import redact

SETTINGS_FILES = ("config.yaml", "hparams.yaml")

_MOST_ROWS = 400


def read_settings(folder: Path) -> dict[str, list[tuple[str, str]]]:
    """Return groups of ``(name, value)``, without unset options and with secrets hidden."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for file in SETTINGS_FILES:
        try:
            root = yaml.compose((folder / file).read_bytes(), yaml.SafeLoader)
        except (OSError, yaml.YAMLError):
            continue
        for path, value in islice(_leaves(root, (), ()), _MOST_ROWS) if root else ():
            if file != "config.yaml":
                group = "hyperparameters"
            elif len(path) > 1:
                group, path = path[0], path[1:]
            else:
                group = "general"
            name = ".".join(path).removesuffix(".class_path").replace("class_path", "class")
            groups.setdefault(group, []).append((name, redact(name, value)))
    order = {"model": 0, "data": 1, "general": 3, "hyperparameters": 4}
    return dict(sorted(groups.items(), key=lambda group: order.get(group[0], 2)))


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
