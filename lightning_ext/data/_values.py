"""What a cell's value means, as a yes or no, a number or a list."""

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from lightning_ext.data._cells import CellError, cell_text, label_name
from lightning_ext.data._formats._records import is_list
from lightning_ext.data._notices import shown

MULTILABEL = 'task="multilabel" (--model.task multilabel)'
REGRESSOR = "SequenceRegressor (--model SequenceRegressor)"
TAGGER = "TokenClassifier with TokenClassificationData (--model TokenClassifier)"
SEPARATORS = "|;,"

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"})
_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SPACED = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
# With each decimal mark, a number whose thousands are set apart by the other.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_LARGEST = 3.4e38  # in float32


def is_missing(text: str) -> bool:
    """Say whether a cell's text stands for a value that is not known."""
    return text.casefold() in _MISSING


def is_flag(value: Any) -> bool:
    """Say whether `flag` takes a value."""
    try:
        flag(value)
    except CellError:
        return False
    return True


def flag(value: Any) -> bool | None:
    """Return whether a label applies, or ``None`` if that is not known.

    Example:
        >>> [flag(value) for value in ("1.0", "No", True, "NA", None)]
        [True, False, True, None, None]
    """
    text = label_name(value).casefold()
    if text in _FLAGS or text in _MISSING:
        return _FLAGS.get(text)
    hint = f' For numbers, use {REGRESSOR}, or task="regression".' * is_number(text)
    raise CellError(
        f"{shown(cell_text(value))} is not 0, 1, true, false, yes or no, or empty for a label "
        f"that is not known. Fix it, or leave that column out of label_column.{hint}"
    )


def is_number(text: str) -> bool:
    """Say whether a text is a number, with either decimal mark."""
    return bool(_readings(text))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of some numbers, if those that show it agree."""
    marks = {mark for each in map(_readings, texts) if len(each) == 1 for mark in each}
    return marks.pop() if len(marks) == 1 else None


def number(value: Any, mark: str | None = None) -> float:
    """Return a cell's number, or NaN if it is missing. ``mark`` settles what ``1,250`` is.

    Example:
        >>> [number(value) for value in ("4,5", "1,250.5", "1e3", "NA")], number("1,250", ",")
        ([4.5, 1250.5, 1000.0, nan], 1.25)
    """
    text = cell_text(value)
    if is_missing(text):
        return math.nan
    readings = _readings(text)
    if not readings:
        raise CellError(
            f"{shown(text)} is not a number. Fix it, leave it empty, or set label_column to a "
            "column of numbers. For classes, use SequenceClassifier (--model SequenceClassifier)."
        )
    if "," in text and mark is None and len(readings) > 1:
        raise CellError(
            f"{shown(text)} could be {readings[',']:g} or {readings['.']:g}. Write the numbers "
            "with a decimal point, and nothing between thousands."
        )
    own = mark if mark in readings and isinstance(value, str) else next(iter(readings))
    if abs(found := readings[own or "."]) > _LARGEST:
        raise CellError(f"{shown(text)} is too large for float32. Use a larger unit.")
    return found


def _readings(text: str) -> dict[str, float]:
    """Return a text's value under each decimal mark with which it is a number."""
    text = _SPACED.sub("", text.replace("\u2212", "-"))
    found = {}
    for mark, other in ".,", ",.":
        digits = text.replace(other, "") if _GROUPED[mark].fullmatch(text) else text
        if other not in digits and _PLAIN.fullmatch(digits := digits.replace(mark, ".")):
            found[mark] = float(digits)
    return found


def as_list(value: Any) -> list[Any] | None:
    """Return the items of a list, set or array, also of one that JSON or Python has spelled.

    Example:
        >>> as_list('["a", "b"]'), as_list("['a' 'b']"), as_list("[4, 27]"), as_list("a")
        (['a', 'b'], ['a', 'b'], [4, 27], None)
    """
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if is_list(value):
        return list(value.tolist() if hasattr(value, "tolist") else value)
    text = cell_text(value) if isinstance(value, str) else ""
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return None
    # NumPy prints no commas, and Python would join its strings.
    with_commas = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text)
    for parse, spelled in (json.loads, text), (ast.literal_eval, with_commas):
        try:
            items = parse(spelled)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return as_list(items) if isinstance(items, list | tuple | set) else None
    if text[0] != "[":
        return None
    return text[1:-1].split(None if re.fullmatch(r"\[[-\d.\s]*\]", text) else ",")
