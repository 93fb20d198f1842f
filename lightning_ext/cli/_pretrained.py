"""``--model.encoder NAME``, as short for a pretrained encoder and the settings that suit one."""

import json
import os
import re
from pathlib import Path

_FLAG = re.compile(r"--model\.(init_args\.)?encoder")
_CLASS = "lightning_ext.encoders.PretrainedEncoder"


def spelled_out(arguments: list[str]) -> list[str]:
    """Return the arguments with an encoder's name in its long form, which later flags amend."""
    for at, argument in enumerate(arguments):
        flag, joined, value = argument.partition("=")
        stop = at + 1 if joined else at + 2
        name = value if joined else "".join(arguments[at + 1 : stop])
        if _FLAG.fullmatch(flag) and name == "TransformerEncoder":  # torch has one of that name too
            return [*arguments[:at], f"{flag}=lightning_ext.encoders.{name}", *arguments[stop:]]
        if _FLAG.fullmatch(flag) and _is_a_model(name):
            long = {"class_path": _CLASS, "init_args": {"name": name, "learning_rate": None}}
            return [*arguments[:at], f"{flag}={json.dumps(long)}", *arguments[stop:]]
    return arguments


def _is_a_model(name: str) -> bool:
    """Tell a model's name or folder from what the parser takes: a class, YAML or a YAML file."""
    if os.path.isfile(f"{name}/config.json"):  # noqa: PTH113  # which takes any text as a path
        return True
    if not re.fullmatch(r"[\w.~/][\w.~/-]*", name) or name == "null" or Path(name).is_file():
        return False
    # Classes are named in capitals, and a model with such a name has its maker before it.
    return not all(map(str.isidentifier, name.split("."))) or name.split(".")[-1].islower()
