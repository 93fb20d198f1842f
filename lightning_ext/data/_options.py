"""What a user can say about a file, to settle what would otherwise be guessed."""

import codecs
from dataclasses import dataclass

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold

_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}  # these are hard to type in a shell


@dataclass(frozen=True)
class TableOptions:
    """The reading options of ``TextClassificationData``. ``None`` means find it out.

    ``likely_text`` and ``likely_label`` are the columns that were found in the training file.
    They are used in another file that has them, and ignored in one that does not.
    """

    text_column: str | int | None = None
    label_column: str | int | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    quotes: bool | None = None
    likely_text: str | None = None
    likely_label: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter in _SPELLED:
            object.__setattr__(self, "delimiter", _SPELLED[self.delimiter])
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(
                f"delimiter is {self.delimiter!r}, but must be one character, such as ';', or "
                "the word tab or space."
            )
        check_encoding(self.encoding)

    @property
    def names(self) -> set[str]:
        """The folded names that a header is expected to hold."""
        columns = (self.text_column, self.label_column, self.likely_text, self.likely_label)
        return {fold(name) for name in columns if position(name) is None and name} - {""}


def position(column: str | int | None) -> int | None:
    """Return a column's position if it is given as a number, which a shell passes as text."""
    return int(str(column)) if str(column).removeprefix("-").isdecimal() else None


def check_encoding(encoding: str | None) -> None:
    """Refuse a name that is not a text encoding's."""
    try:
        if encoding is not None:
            "a".encode(codecs.lookup(encoding).name)
    except LookupError:
        raise InputError(
            f"encoding is {encoding!r}, but must be one that Python knows, such as utf-8 or cp1251."
        ) from None
