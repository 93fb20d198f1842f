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
    path: str | os.PathLike[str],
    texts: Sequence[str],
    labels: Sequence[str],
    probabilities: Sequence[float],
) -> None:
    """Write ``text,label,probability`` so that a spreadsheet shows each as it is."""
    rows = (
        (_inert(text), label if _NUMBER.fullmatch(label) else _inert(label), round(float(share), 6))
        for text, label, share in zip(texts, labels, probabilities, strict=True)
    )
    write_rows(path, ["text", "label", "probability"], rows)


def write_rows(
    path: str | os.PathLike[str], columns: Sequence[str], rows: Iterable[Iterable[object]]
) -> None:
    """Write a CSV file. An earlier one at ``path`` stays whole until the new one is complete."""
    try:
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        with replacing(Path(path)) as new, new.open("w", encoding="utf-8-sig", newline="") as file:
            # Quoting every text keeps it one cell where Excel splits at semicolons.
            file.write(",".join(columns) + "\r\n")
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. Close it if a spreadsheet has "
            "it open, or choose another path."
        ) from error


def _inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _STARTS_A_FORMULA.match(text) else text
