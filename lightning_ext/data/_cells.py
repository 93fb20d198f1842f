"""What a cell holds: a text, a label, a number, a flag or a column's name."""

import ast
import datetime
import json
import math
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np

from lightning_ext._utils.errors import InputError
from lightning_ext.data._messages import MAX_CELL_LENGTH, Position, shown

_SURROGATES = re.compile("[\ud800-\udfff]")
# Three zeros after the mark may be a thousand. The exponent is how NumPy saves a number.
_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]00?|(\.0+)?[eE]\+00)")
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_FOR_FEATURES = " For sequences of numbers, use FeatureSequenceData (--data.train)."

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

# Each role's own name, and then the names that are used for it if no column has that one.
TEXT_NAMES = (
    {"text"},
    {
        *("texts", "sentence", "sentences", "review", "tweet", "message", "utterance", "query"),
        *("question", "comment", "content", "body", "document", "description", "input", "phrase"),
        *("review text", "comment text", "tweet text", "full text", "data.text"),
        *("texte", "texto", "testo", "tekst", "satz", "frase", "текст", "文本"),
    },
)
LABEL_NAMES = (
    {"label"},
    {
        *("labels", "class", "category", "target", "intent", "sentiment", "topic", "tag"),
        *("rating", "class index", "class name", "label name", "polarity", "emotion"),
        *("klasse", "kategorie", "classe", "catégorie", "categoría", "etiqueta", "метка", "标签"),
    },
)
ANY_TEXT_NAME = set.union(*TEXT_NAMES)
ANY_LABEL_NAME = set.union(*LABEL_NAMES)
USUAL_NAMES = ANY_TEXT_NAME | ANY_LABEL_NAME


class CellError(InputError):
    """A cell that cannot be used."""

    def at(self, source: str, unit: str, number: Position) -> InputError:
        """Return the error with the cell's place in front."""
        return InputError(f"{source}, {unit} {number}: {self}")


def is_list(value: Any) -> bool:
    """Say whether a value is a list, a tuple or an array, rather than one item or a record."""
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes | Mapping)


def cell_text(value: Any) -> str:
    """Return a cell as tidy text, which is empty if the value is missing.

    Example:
        >>> [cell_text(value) for value in (" NA ", None, float("nan"), 2.0, ["spam"])]
        ['NA', '', '', '2', 'spam']
    """
    text = value if type(value) is str else _spelled(value)
    if len(text) > MAX_CELL_LENGTH:
        raise CellError(
            f"a cell holds {len(text):,} characters, and the limit is {MAX_CELL_LENGTH:,}. "
            "Shorten it."
        )
    if "\r" in text or "\0" in text:
        text = re.sub("\r{0,2}\n|\r", "\n", text.replace("\0", ""))
    if not text.isascii():
        # Half of an emoji, left by cutting text in JavaScript, cannot be encoded.
        text = unicodedata.normalize("NFC", _SURROGATES.sub("\ufffd", text)).strip()
        text = text.strip(_INVISIBLE)
    return text.strip()


def _spelled(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise CellError("a cell holds bytes that are not UTF-8. Store it as text.") from None
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(int(value) if float(value).is_integer() else value)
    if isinstance(value, datetime.datetime):  # a workbook has no date without a time
        return str(value).removesuffix(" 00:00:00")
    if hasattr(value, "tolist"):
        return _spelled(value.tolist())
    if isinstance(value, list | tuple) and len(value) <= 1:  # as labelling tools export one label
        return _spelled(value[0]) if value else ""
    if isinstance(value, list | tuple | dict | set):
        raise CellError(
            f"a cell holds {shown(value)}, but one value was expected. Keep one."
            + _FOR_FEATURES * str(value).startswith("[[")
        )
    return str(value)


def label_name(value: Any) -> str:
    """Return a label's name, the same however a spreadsheet has spelled its number.

    Example:
        >>> [label_name(value) for value in (1, 1.0, " 1.0 ", "01", "1.5")]
        ['1', '1', '1', '01', '1.5']
    """
    text = " ".join(cell_text(value).split())
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def preview(value: Any) -> str:
    """Return enough of any cell to judge its column by. It may be in a column that is not used."""
    try:
        return cell_text(value[:500] if isinstance(value, str) else value)
    except CellError:
        return shown(value)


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
    hint = f' For numbers, use {REGRESSOR}, or task="regression".' if is_number(text) else ""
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
    """Return a cell's number, or NaN if it is missing. ``mark`` decides what ``1,250`` is.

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


@lru_cache(maxsize=1024, typed=True)  # every JSON record repeats its keys
def fold(name: Hashable) -> str:
    """Return what is left of a name without its case and spacing, and nothing for a filler.

    Example:
        >>> fold(" Review_Text "), fold("Unnamed: 0")
        ('review text', '')
    """
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    text = re.sub(r"[\s_\-\u200b\ufeff]+", " ", text).strip(" #*:")
    return "" if re.fullmatch(r"unnamed: \d+|index level \d+", text) else text


def did_you_mean(wanted: str | int, names: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of a table's names, if one is near.

    Example:
        >>> did_you_mean("Lable", ["text", "label"]), did_you_mean("topic", ["text", "label"])
        (" Did you mean 'label'?", '')
    """
    spelt = {fold(name): name for name in names if fold(name)}
    parts = [fold(part) for part in str(wanted).split(",")]
    if len(parts) > 1 and all(part in spelt for part in parts):
        return f" For several, write a list: '[{', '.join(spelt[part] for part in parts)}]'."
    close = get_close_matches(fold(wanted)[:100], spelt, n=1)
    return f" Did you mean {spelt[close[0]]!r}?" if close else ""


def is_id(name: str) -> bool:
    """Say whether a column is named as one that numbers the rows."""
    return bool(re.fullmatch(r"(\w+ )?(id|idx|index)|(no|nr|number)\.?", fold(name)))


def known_names(row: Iterable[str], expected: set[str]) -> int:
    """Count a row's different names that are usual or ``expected``. Two are no accident."""
    names = {fold(cell.strip(' "')) for cell in row}
    return sum(name in USUAL_NAMES or name in expected or is_id(name) for name in names)
