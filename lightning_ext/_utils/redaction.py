"""Keep secrets out of what gets passed around, and keep a user's text from acting as code."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"

# Names are matched in snake case, at their end.
_SURE = (
    r"(?:pass(?:w(?:or)?d|phrase|code)|(?<![a-z])(?:pwd?|(?:db|user|admin|smtp)_?pass)|secret"
    r"|credentials?|authorization|connection_string|(?<![a-z])cookie"
    r"|(?:api|access|account|private|secret|license|subscription|encryption|signing|auth|bearer"
    r"|session|refresh|sas|tracking|hf|hub|huggingface|openai|anthropic|wandb|comet|mlflow|neptune"
    r"|aws|azure|gcp|github|gitlab|slack|kaggle)[_-]?(?:key(?:_id)?|token))"
)
_SECRET_NAME = re.compile(rf"{_SURE}s?$|^token$")
# A key or a token may also be a dictionary's or a tokenizer's. Then the value decides.
_MAYBE_SECRET_NAME = re.compile(r"(?:^|_)(?:key|token|auth|pass|pat)$")
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:pad|padding|unk|unknown|bos|eos|sep|cls|mask|start|end|stop|blank|special|label"
    r"|target|input|output|text|image|feature|sort|group|column|metric|loss|monitor|cache|state"
    r"|primary|batch|data|id|forward|backward)s?_[a-z]+$"
)
_ORDINARY_VALUE = re.compile(r".{0,7}|[<\[].*[>\]]|(?=.{,16}$)([a-z]+\d{0,2}([_./ ]|$))+", re.S)

_IN_TEXT = [  # the first group stays
    re.compile(r"(://)[^/\s]+(?=@)"),  # a login
    re.compile(r"(\w\w:/)[^/\s:]+:[^/\s]+(?=@)"),  # the same, once it was taken for a path
    re.compile(
        r"([?&][\w-]*(?:key|sig|signature|token|credential|secret|pass|passw(?:or)?d|pwd|auth)=)"
        r"[^&\s'\"]+",
        re.I,
    ),
    re.compile(rf"((?:^|[;\s])[\w.-]*{_SURE}=)[^;\s'\"]+", re.I),  # a connection string, or a flag
    re.compile(r"(\b(?:Bearer|Basic) )(?=\S*[\d=])[\w.~+/=-]{12,}"),
    re.compile(r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]+"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+"),
    re.compile(  # what the big services' keys begin with
        r"()(?<![\w-])(?:(?:sk-|wandb_v1_|github_pat_|glpat-|xox[abps]-|AIza)[\w-]{20,}"
        r"|(?:hf|gh[opsu])_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
    ),
]
_ASSIGNED = re.compile(  # a name, what joins it to its value, and that value
    rf"(?<![\w.-])((--)?[\w.-]*(?:{_SURE}|key|token))"
    r"(['\"]?\s*[=:]\s*['\"]?(?:Bearer |Basic )?|(?(2)\s+|(?!)))([^\s,'\"}]+)",
    re.I,
)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def redact(name: object, value: Any) -> Any:
    """Return a setting as it may be shared. One that holds no secret is returned itself.

    A secret is known by the name of its setting, or by its form.

    Example:
        >>> redact("logger", {"api_key": "abc", "uri": "https://ana:abc@example.com"})
        {'api_key': '(hidden)', 'uri': 'https://(hidden)@example.com'}
        >>> redact("tokens", {"pad_token": "<pad>", "sort_key": "length"})
        {'pad_token': '<pad>', 'sort_key': 'length'}
    """
    if isinstance(value, str | bytes | int | Mapping) and _is_named_secret(str(name), value):
        return HIDDEN
    if isinstance(value, str | os.PathLike):
        text = original = os.fspath(value)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return value if text == original else text
    if isinstance(value, list | tuple):
        items = [redact(name, item) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else items if isinstance(value, list) else tuple(items)
    fields = value
    if isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type)):
        fields = getattr(value, "__dict__", None)
    if not isinstance(fields, Mapping):
        return value
    pairs = [(key, item, redact("", key), redact(key, item)) for key, item in fields.items()]
    is_same = all(key is new_key and item is new for key, item, new_key, new in pairs)
    return value if is_same else {key: item for _, _, key, item in pairs}


def _is_named_secret(name: str, value: object) -> bool:
    words, is_sure, is_possible = _read_name(name)
    if isinstance(value, str | bytes):
        is_odd = isinstance(value, str) and is_possible and not _ORDINARY_VALUE.fullmatch(value)
        return bool(value) and (is_sure or is_odd)
    if isinstance(value, Mapping):  # and not a loss or a metric that is named "token"
        return bool(value) and words.rstrip("s").endswith(("credential", "secret"))
    return type(value) is int and words.endswith(("password", "pwd", "passcode"))


@lru_cache(maxsize=1024)  # a callback's state may hold a long list
def _read_name(name: str) -> tuple[str, bool, bool]:
    """Return its last part in snake case, whether that is a secret's, and whether it may be."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name.rpartition(".")[2].lstrip("-")).lower()
    is_possible = _MAYBE_SECRET_NAME.search(words) and not _HARMLESS_NAME.search(words)
    return words, bool(_SECRET_NAME.search(words)), bool(is_possible)


def holds_secret(name: object, value: Any) -> bool:
    """Say whether `redact` would hide anything."""
    return redact(name, value) is not value


def redact_text(text: str) -> str:
    """Return a message without the secrets that it quotes."""

    def hide(found: re.Match[str]) -> str:
        return found[1] + found[3] + HIDDEN if _is_named_secret(found[1], found[4]) else found[0]

    return _ASSIGNED.sub(hide, redact("", text))


def redact_arguments(arguments: list[str]) -> list[str]:
    """Return a command line without its secrets.

    Example:
        >>> redact_arguments(["--data.db_pwd", "abc", "--model.acme_key=k3y-0f-m1ne", "--seed=1"])
        ['--data.db_pwd', '(hidden)', '--model.acme_key=(hidden)', '--seed=1']
    """
    shown = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, joined, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = flag or (before if before.startswith("--") and "=" not in before else "")
        shown.append(flag + joined + redact_text(redact(name, value)))
    return shown


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would obey.

    Example:
        >>> print(printable("\x1b[31mred"))
        \x1b[31mred
    """
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_terminal(message: object) -> str:
    """Return a message without secrets or control characters."""
    return printable(redact_text(str(message)))


def inert_cell(cell: object, *, numbers_too: bool = False) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or (not numbers_too and _NUMBER.fullmatch(cell)):
        return cell
    return f"'{cell}" if _STARTS_A_FORMULA.match(cell) else cell
