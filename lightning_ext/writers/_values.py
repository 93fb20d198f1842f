"""Turn what users pass into the plain host values that adapters get."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ext._core import InputError, inert_cell, read_numbers

Cell = str | int | float | bool | None


def check_name(name: object) -> None:
    """Refuse a name that no backend could show."""
    if not isinstance(name, str) or not name:
        raise InputError(f"The name is {name!r}, but must be a string such as 'train/loss'.")


def check_not_sharded(name: str, value: object) -> None:
    """Refuse a DTensor: the writer runs on rank 0 alone, where gathering one would hang."""
    if isinstance(value, Tensor) and hasattr(value, "full_tensor"):
        raise InputError(
            f"{name!r} is a DTensor, of which this rank holds only a part. "
            "Call .full_tensor() on every rank, and write the result."
        )


def to_floats(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the values as floats, with one host read for each device and dtype."""
    numbers: list[Tensor | float] = []
    for name, value in values.items():
        check_name(name)
        check_not_sharded(name, value)
        is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        numbers.append(value.detach().reshape(()) if is_number else _to_float(name, value))
    return dict(zip(values, read_numbers(numbers), strict=True))


def _to_float(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float):
        return float(value)
    found = type(value).__name__
    if isinstance(value, Tensor | np.ndarray):
        found += f" of shape {tuple(value.shape)}"
    raise InputError(
        f"The scalar {name!r} is a {found}, but must be one real number. "
        "Reduce it first, or write it as a histogram or as text."
    )


def to_tensor(name: str, values: Any) -> Tensor:
    """Return the values of a histogram as a tensor."""
    check_not_sharded(name, values)
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The histogram {name!r} was given a {type(values).__name__}, but needs a Histogram, "
            "a tensor or an array of numbers."
        ) from error


def to_table(
    name: str, columns: Iterable[object], rows: Iterable[Iterable[object]]
) -> tuple[list[str], list[list[Cell]]]:
    """Return a copy of the table that holds only strings, numbers, booleans and ``None``."""
    header = [str(column) for column in columns]
    if isinstance(columns, str) or not header or len(set(header)) < len(header):
        raise InputError(
            f"The table {name!r} has the columns {columns!r}, but needs a list of distinct names."
        )
    cells = []
    for index, row in enumerate(_on_host(rows)):
        row = _on_host(row)
        values = None if isinstance(row, str | Mapping) or not np.iterable(row) else list(row)
        if values is None or len(values) != len(header):
            raise InputError(
                f"Row {index} of the table {name!r} is {row!r}, but must be a list with one value "
                f"for each of {header}."
            )
        cells.append([_to_cell(value) for value in values])
    return header, cells


def _on_host(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _to_cell(value: object) -> Cell:
    value = _on_host(value)
    if value is None or isinstance(value, int | float):
        return value
    return encodable(str(value))


def encodable(text: str) -> str:
    """Spell out lone surrogates, as in an undecodable file name: no backend can store them."""
    return text.encode(errors="backslashreplace").decode()


def to_csv(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Return a table as the content of a CSV file, in which no text is a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(inert_cell, row) for row in [columns, *rows])
    return buffer.getvalue()
