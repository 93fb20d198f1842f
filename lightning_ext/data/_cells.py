"""What a cell's value means, as a text or as a label."""

import datetime
import re
import unicodedata
from typing import Any

import numpy as np

from lightning_ext._core import InputError
from lightning_ext.data._limits import MAX_CELL_LENGTH
from lightning_ext.data._notices import Position, shown

_SURROGATES = re.compile("[\ud800-\udfff]")
# Three zeros after the mark may be a thousand. The exponent is how NumPy saves a number.
_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]00?|(\.0+)?[eE]\+00)")
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_FOR_FEATURES = " For sequences of numbers, use FeatureSequenceData (--data.train)."


class CellError(InputError):
    """A cell that cannot be used."""

    def at(self, source: str, unit: str, number: Position) -> InputError:
        """Return the error with the cell's place in front."""
        return InputError(f"{source}, {unit} {number}: {self}")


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
