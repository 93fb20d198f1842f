"""The flags that a parser takes, with those of the classes that its arguments choose."""

import collections.abc
import contextlib
import inspect
import os
import pkgutil
import re
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import jsonargparse
import yaml
from lightning_utilities.core.inheritance import get_all_subclasses

_PLAIN_FLAG = re.compile(r"--[\w.]+(?<!\.help)")  # not the variants that append or explain
_TAKE_A_FILE = ("c", "config", "model", "data", "trainer")
_NO_CHOICE_OF_CLASS = ("builtins", "collections", "os", "pathlib", "typing", "datetime")
_ABSTRACT: dict[type, type] = {dict: collections.abc.Mapping, list: collections.abc.Sequence}


class Flags:
    """What may be set, by names such as ``model.encoder.cell``.

    A class's arguments are known once `follow` has seen the class chosen, or if it is a default.

    Attributes:
        actions: The parser's entry for each name.
        chosen: The class that each name holds.
    """

    def __init__(self, parser: ArgumentParser) -> None:
        self.actions = _actions(parser)
        self.chosen: dict[str, type] = {}
        for name, action in list(self.actions.items()):
            default = action.default
            if isinstance(default, dict | jsonargparse.Namespace) and "class_path" in default:
                self.follow(name, default["class_path"])

    def follow(self, name: str, value: object) -> None:
        """Take note of a setting. If it chooses a class, that class's arguments become known."""
        parent = name.rpartition(".")[0]
        holder = parent if name not in self.actions and self.takes(parent, dict) else name
        if not isinstance(value, str) or not (classes := self.classes(holder)):
            return
        found: Any = classes.get(value)
        if found is None and "." in value:
            with contextlib.suppress(Exception):  # the parser has imported it, or says why not
                found = pkgutil.resolve_name(value)
        if isinstance(found, type):
            self.chosen[name] = found
            others = {n: a for n, a in self.actions.items() if not n.startswith(f"{name}.")}
            self.actions = others | {f"{name}.{n}": a for n, a in arguments_of(found).items()}

    def classes(self, name: str) -> dict[str, type]:
        """Return the classes that a flag takes by their bare names."""
        bases = [
            kind
            for kind in self._types(name)
            if isinstance(kind, type) and kind.__module__.split(".")[0] not in _NO_CHOICE_OF_CLASS
        ]
        found = {cls for base in bases for cls in (base, *get_all_subclasses(base))}
        # Of two with one name, such as TransformerEncoder, ours is meant.
        ordered = sorted(found, key=lambda cls: (is_ours(cls), cls.__module__, cls.__name__))
        return {
            cls.__name__: cls
            for cls in ordered
            if not cls.__name__.startswith("_") and not inspect.isabstract(cls)
        }

    def choices(self, name: str) -> list[str]:
        """Return the words that a flag takes."""
        literals = (kind for kind in self._types(name) if get_origin(kind) is Literal)
        return list(dict.fromkeys(str(word) for kind in literals for word in get_args(kind)))

    def takes(self, name: str, kind: type) -> bool:
        """Say whether a flag takes a value of a built-in type, such as ``dict``."""
        return any(_is_a(kind, hint) for hint in self._types(name, inside=False))

    def _types(self, name: str, *, inside: bool = True) -> Iterator[Any]:
        return _alternatives(getattr(self.actions.get(name), "_typehint", None), inside)


def is_ours(cls: type) -> bool:
    """Say whether this package defines a class."""
    return cls.__module__.startswith("lightning_ext.")


@cache
def arguments_of(cls: type) -> dict[str, Action]:
    """Return the entries for a class's arguments, with those that it passes to its base."""
    parser = jsonargparse.ArgumentParser(add_help=False)
    with contextlib.suppress(Exception):  # anyone's class: the real parser reports on it
        parser.add_class_arguments(cls, fail_untyped=False)
    return _actions(parser)


def _actions(parser: ArgumentParser) -> dict[str, Action]:
    return {
        flag[2:]: action
        for action in parser._actions
        for flag in action.option_strings
        if _PLAIN_FLAG.fullmatch(flag) and action.help != SUPPRESS
    }


def _is_a(kind: type, hint: Any) -> bool:
    origin = get_origin(hint)
    return hint is kind or (kind in (dict, list) and origin in (kind, _ABSTRACT[kind]))


def _alternatives(hint: Any, inside: bool) -> Iterator[Any]:
    """Yield the types in a union and, with ``inside``, those in a container or from a factory."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal or not parts or not (inside or origin in (Union, UnionType)):
        yield hint
        return
    for part in parts[-1:] if origin is collections.abc.Callable else parts:
        yield from _alternatives(part, inside)


def settings_in(arguments: list[str]) -> Iterator[tuple[str, object, str]]:
    """Yield each setting's name and value, and the YAML file that it is in, if any, in order."""
    for argument, after in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, joined, value = argument.partition("=")
        if not flag.startswith("--") and flag != "-c":
            continue
        name = flag.lstrip("-").rstrip("+").replace(".init_args", "").removesuffix(".class_path")
        value = value if joined else "" if after.startswith("--") else after
        content, file = _parsed(name, value)
        if name in ("c", "config") and isinstance(content, dict):
            yield from ((n, v, file) for n, v in _flattened("", content))
        elif isinstance(content, dict | list):
            yield name, None, ""
            yield from ((n, v, file) for n, v in _flattened(name, content))
        else:
            yield name, value, ""


def _parsed(name: str, value: str) -> tuple[object, str]:
    # Any other flag's JSON file may hold a whole data set, and a pipe can be read only once.
    may_be_file = name in _TAKE_A_FILE or value.endswith((".yaml", ".yml"))
    try:
        is_file = may_be_file and os.path.isfile(value)  # noqa: PTH113  # which takes any text
        return yaml.safe_load(Path(value).read_bytes() if is_file else value), (
            value if is_file else ""
        )
    except (OSError, ValueError, yaml.YAMLError):
        return None, ""


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(name, item)
    elif isinstance(value, dict):
        for key in sorted(value, key=lambda key: key != "class_path"):
            own = name if key in ("class_path", "init_args") else f"{name}.{key}".lstrip(".")
            if key != "dict_kwargs":
                yield from _flattened(own.rstrip("+"), value[key])
    else:
        yield name, value
