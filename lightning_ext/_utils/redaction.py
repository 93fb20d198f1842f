"""Keep secrets out of what gets passed around, and keep a user's text from acting as code."""

import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "(hidden)"
# A bare "key" or a "pad_token" is no secret, so those two words need another beside them.
_NAME = (
    r"(?:(?:api|access|account|private|secret|license|subscription)[_-]?key(?:_id)?"
    r"|passw(?:or)?d|passphrase|secret|credentials?|authorization|connection_string"
    r"|(?:(?<![\w-])|(?:access|auth|api|hf|hub|bearer|session|refresh|sas|tracking)[_-]?)token)"
)
_SECRET = re.compile(rf"{_NAME}$", re.I)
_IN_TEXT = [
    re.compile(r"(://)[^/\s]+(?=@)"),  # a login
    re.compile(r"(\w\w:/)[^/\s:]+:[^/\s]+(?=@)"),  # the same, once it was taken for a path
    re.compile(r"([?&](?:[\w-]*(?:key|sig|signature|token|credential))=)[^&\s'\"]+", re.I),
]
_ASSIGNED = re.compile(rf"({_NAME}['\"]?\s*[=:]\s*['\"]?|--[\w.]*{_NAME}\s+)[^\s,'\"}}]+", re.I)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def redact(name: object, value: Any) -> Any:
    """Return a setting as it may be shared. Dictionaries and lists are copied, at any depth.

    Example:
        >>> redact("logger", {"api_key": "abc", "uri": "https://ana:abc@example.com"})
        {'api_key': '(hidden)', 'uri': 'https://(hidden)@example.com'}
    """
    if isinstance(value, str | Mapping | list) and value and _SECRET.search(str(name)):
        return _HIDDEN
    if isinstance(value, Mapping):
        return {redact("", key): redact(key, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact(name, item) for item in value)
    for pattern in _IN_TEXT if isinstance(value, str) else ():
        value = pattern.sub(rf"\1{_HIDDEN}", value)
    return value


def holds_secret(name: object, value: Any) -> bool:
    """Say whether `redact` would hide anything."""
    if isinstance(value, Mapping | list | tuple) and not _SECRET.search(str(name)):
        items = value.items() if isinstance(value, Mapping) else ((name, item) for item in value)
        return any(holds_secret(*item) for item in items)
    return isinstance(value, str | Mapping | list | tuple) and redact(name, value) != value


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would obey.

    Example:
        >>> print(printable("\x1b[31mred"))
        \x1b[31mred
    """
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_terminal(message: object) -> str:
    """Return a message without secrets or control characters."""
    return printable(_ASSIGNED.sub(rf"\1{_HIDDEN}", redact("", str(message))))


def inert_cell(cell: object, *, numbers_too: bool = False) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or (not numbers_too and _NUMBER.fullmatch(cell)):
        return cell
    return f"'{cell}" if _STARTS_A_FORMULA.match(cell) else cell
