"""JSON Lines and JSON arrays, read one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from lightning_ext._core import InputError
from lightning_ext.data._limits import MAX_JSON_DEPTH, MAX_RECORD_LENGTH

_CHUNK = 2**16
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[[\s\[{]*")')
_ARRAY_A_LINE = re.compile(r"\s*\[[^\r\n]*\][ \t]*[\r\n]\s*\[")
_DECODER = json.JSONDecoder(strict=False)  # not strict: a string may hold a raw tab


def is_json(text: IO[str], name: str) -> bool:
    """Say whether a file is JSON, by its name or by how it opens."""
    start = text.read(_CHUNK)
    text.seek(0)
    named = re.search(r"\.(json|jsonl|ndjson)(\.gz|\.zip)?$", name, re.IGNORECASE)
    return bool(named or _OPENS_JSON.match(start))


def json_records(text: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yield the values in a file, or the items of its one array, each with its first line."""
    buffer = text.read(_CHUNK)
    in_array = buffer.lstrip().startswith("[") and not _ARRAY_A_LINE.match(buffer)
    start = buffer.index("[") + 1 if in_array else 0
    newline = "\n" if "\n" in buffer or "\r" not in buffer else "\r"
    line, counted_to, ended = 1, 0, False
    while True:
        start = _BETWEEN_RECORDS.match(buffer, start).end()  # type: ignore[union-attr]
        line += buffer.count(newline, counted_to, start)
        counted_to = start
        if in_array and buffer.startswith("]", start):
            in_array, start = False, start + 1
            continue
        if ended and start == len(buffer):
            if in_array:
                raise InputError(f"{name} is cut short: its array is not closed. Save it again.")
            return
        parsed = _parse(buffer, start, name, line, newline, ended)
        if parsed:
            value, start = parsed
            yield line, value
        else:
            more = text.read(max(_CHUNK, len(buffer) - start))  # doubling keeps retries linear
            buffer, start, counted_to, ended = buffer[start:] + more, 0, 0, not more


def _parse(
    buffer: str, start: int, name: str, line: int, newline: str, ended: bool
) -> tuple[Any, int] | None:
    """Return the value at ``start`` and where it ends, or ``None`` if more text may complete it."""
    try:
        value, end = _DECODER.raw_decode(buffer, start)
    except json.JSONDecodeError as error:
        unfinished = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
        if ended or not unfinished:
            fault = line + buffer.count(newline, start, error.pos)
            record = f", in the record that starts on line {line}" if fault > line else ""
            raise InputError(
                f"{name}, line {fault}: this is not valid JSON ({error.msg.removesuffix(' at')})"
                f"{record}. Fix it, or export the file again."
            ) from None
        if len(buffer) - start > MAX_RECORD_LENGTH:
            raise InputError(
                f"{name}, line {line}: a record is longer than the limit of {MAX_RECORD_LENGTH:,} "
                "characters. Write one example a record, as JSON Lines or in one array."
            ) from None
        return None
    except RecursionError:
        raise _too_deep(name, line) from None
    except ValueError:  # Python refuses to convert thousands of digits
        raise InputError(f"{name}, line {line}: a number is too long. Put it in quotes.") from None
    brackets = buffer.count("[", start, end) + buffer.count("{", start, end)
    if brackets > MAX_JSON_DEPTH and _nests_too_deep(value):
        raise _too_deep(name, line)
    return (value, end) if ended or end < len(buffer) else None


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return False
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return True


def _too_deep(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} "
        "levels. Write one flat record for each example."
    )
