"""The predictions file."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_ext._core import InputError, replacing

_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def write_predictions(
    path: str | os.PathLike[str], columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Write a CSV file such that a spreadsheet shows each cell as it is.

    An earlier file at ``path`` stays whole until the new one is complete.
    """
    cells = ([_inert(c, cell) for c, cell in zip(columns, row, strict=False)] for row in rows)
    try:
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        with replacing(Path(path)) as new, new.open("w", encoding="utf-8-sig", newline="") as file:
            # Quoting every text keeps it one cell where Excel splits at semicolons.
            file.write(",".join(columns) + "\r\n")
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. Close it if a spreadsheet has "
            "it open, or choose another path."
        ) from error


def _inert(column: str, cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or (column != "text" and _NUMBER.fullmatch(cell)):
        return cell
    return f"'{cell}" if _STARTS_A_FORMULA.match(cell) else cell
