"""Explain arguments that a parser has refused: which is wrong, and what is nearest to it."""

import re
from argparse import ArgumentError, ArgumentParser
from collections.abc import Collection
from difflib import SequenceMatcher, get_close_matches

from lightning_ext._utils.errors import InputError
from lightning_ext.cli._flags import Flags, arguments_of, is_ours, settings_in
from lightning_ext.cli._help import COMMANDS, TRAINER_COMMANDS

_ALIKE = 0.7  # difflib's ratio, below which a suggestion misleads more often than it helps
_ELSEWHERE_CALLED = {"lr": "learning_rate", "epochs": "max_epochs", "seed": "seed_everything"}
_ELSEWHERE_CALLED |= {"checkpoint": "ckpt_path", "gpus": "devices"}
_BESIDE_WORDS = {bool: "true or false", int: "a whole number", list: "a list"}
_MOST_CLASSES = 4


def refusal(
    command: str, parser: ArgumentParser, arguments: list[str], error: ArgumentError | str
) -> InputError:
    """Return the error for arguments that ``parser`` has refused with ``error``."""
    message = _fault(command, Flags(parser), arguments, str(error)) or _essence(str(error))
    more = " all" if command in TRAINER_COMMANDS else ""
    return InputError(f"{message}\nFor all options: lightning-ext {command} --help{more}")


def _fault(command: str, flags: Flags, arguments: list[str], error: str) -> str | None:
    """Find the setting that the parser complains of. Its own words differ from release to release.

    A setting is blamed only if the parser's message names it, so a valid one never is.
    """
    words = set(re.findall(r"\w[\w-]*", error))
    for name, value, file in settings_in(arguments):
        name = name.removeprefix(f"{command}.")
        flags.follow(name, value)
        start = "" if file else "--"
        where = f"{start}{name} in {file}" if file else f"--{name}"
        if name not in flags.actions:
            if name.rpartition(".")[2] in words and not _is_a_key(name, flags):
                return f"{where} {_unknown(command, name, flags, start)}"
        elif isinstance(value, str) and value in error and (why := _value(name, value, flags)):
            return f"{where} is {value!r}, {why}"
    if stray := re.search(r"nrecognized arguments: ([^-\s]\S*)", error):
        return f"{stray[1]} has no flag before it. Write: {command} {COMMANDS[command].usage}"
    return None


def _is_a_key(name: str, flags: Flags) -> bool:
    """Say whether a name lies in a dictionary, whose keys are the user's to choose."""
    if name.rpartition(".")[0] in flags.chosen:
        return False
    parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
    return name == "subcommand" or any(
        flags.takes(parent, dict) and parent not in flags.chosen for parent in parents
    )


def _unknown(command: str, name: str, flags: Flags, start: str) -> str:
    parent, _, last = name.rpartition(".")
    owner = flags.chosen[parent].__name__ if parent in flags.chosen else command
    others = [other for other in COMMANDS if f"--{name}" in COMMANDS[other].options]
    if others and parent not in flags.actions:
        return f"is an option of {others[0]}, not of {command}. Leave it out."
    classes = flags.classes(parent)
    having = [own for own in _offered(classes) if last in arguments_of(classes[own])]
    # A name that another class takes is under the right group, so only that group is searched.
    meant = _nearest(name, [n for n in flags.actions if not having or n.startswith(f"{parent}.")])
    hint = f" Did you mean {start}{meant}?" if meant else ""
    if having:
        listed = ", ".join(sorted(having)[:_MOST_CLASSES]) + (
            " and more" if having[_MOST_CLASSES:] else ""
        )
        if parent not in flags.chosen:
            return f"needs a class in {start}{parent} before it. It is an option of {listed}.{hint}"
        return (
            f"is an option of {listed}, but {start}{parent} is {owner}.{hint or ' Leave it out.'}"
        )
    return f"is not an option of {owner}.{hint}"


def _offered(classes: dict[str, type]) -> list[str]:
    """Return ours if there are any: every torch layer is an ``nn.Module``, as an encoder is."""
    return [name for name, cls in classes.items() if is_ours(cls)] or list(classes)


def _nearest(name: str, known: Collection[str]) -> str | None:
    """Match the last parts, since a flag is often given under the wrong group or under none."""
    parent, _, last = name.lower().replace("-", "_").rpartition(".")

    def likeness(other: str) -> tuple[float, float]:
        own_parent, _, own = other.rpartition(".")
        if own == _ELSEWHERE_CALLED.get(last):
            return 0.99, _ratio(parent, own_parent)
        joined = _ratio(last, other) if not parent else 0  # --data_train_file
        return max(_ratio(last, own), joined), _ratio(parent, own_parent)

    def rank(other: str) -> float:
        own, of_parent = likeness(other)
        return own + 0.2 * of_parent

    return max((other for other in known if likeness(other)[0] >= _ALIKE), key=rank, default=None)


def _ratio(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()


def _value(name: str, value: str, flags: Flags) -> str | None:
    """Say what is wrong with a word or a class's name, if the flag takes such."""
    classes, choices = flags.classes(name), flags.choices(name)
    if value in (*classes, *choices, "null", "true", "false") or not re.fullmatch(
        r"[A-Za-z][\w-]*", value
    ):
        return None
    if choices:
        close = get_close_matches(value.lower(), choices, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        if (name, value) == ("model.task", "regression"):
            hint = " For numbers, use --model SequenceRegressor."
        others = [text for kind, text in _BESIDE_WORDS.items() if flags.takes(name, kind)]
        return f"but must be {' or '.join([*others, *choices])}.{hint}"
    if not classes or flags.takes(name, str):
        return None
    by_case = {own.lower(): own for own in classes}
    close = get_close_matches(value.lower(), by_case, n=1)
    hint = f" Did you mean {by_case[close[0]]}?" if close else ""
    return f"which is not a class that it takes.{hint} Give a class of your own as my_module.Name."


def _essence(error: str) -> str:
    """Return a parser's message without its list of the types that it tried."""
    noise = re.compile(
        r"Does not validate|Subtypes:|Errors:|Given value|.*'NoneType'>$|Problem with"
    )
    lines = (line.strip(" -") for line in error.splitlines())
    return " ".join(dict.fromkeys(line for line in lines if line and not noise.match(line)))
