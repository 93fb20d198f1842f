"""Any source of rows as a ``Table``. A file's format is told by its content."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_ext.data._formats._delimited import delimited_table
from lightning_ext.data._formats._files import decode, open_bytes, peek
from lightning_ext.data._formats._json import is_json, json_records
from lightning_ext.data._formats._parquet import parquet_table
from lightning_ext.data._formats._records import json_table, python_table
from lightning_ext.data._formats._table import Table
from lightning_ext.data._formats._xlsx import workbook_table
from lightning_ext.data._options import TableOptions

Source = str | os.PathLike | Iterable[Any]  # type: ignore[type-arg]  # jsonargparse needs it bare


def as_path(source: Source | None) -> Path | None:
    """Return a source's path, or ``None`` if it is not a file."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


@contextmanager
def open_table(
    source: Source, name: str, options: TableOptions, *, labelled: bool
) -> Iterator[Table]:
    """Open a file, or wrap rows that are in memory."""
    path = as_path(source)
    if path is None:
        yield python_table(source, name)
        return
    with open_bytes(path) as stream:
        if peek(stream, 4) == b"PK\x03\x04":
            yield workbook_table(stream, name, options)
            return
        if peek(stream, 5) == b"PAR1\x15":
            yield parquet_table(stream, name)
            return
        text = decode(stream, name, options.encoding)
        encoding = text.encoding.removesuffix("-sig")
        if is_json(text, name):
            yield replace(json_table(json_records(text, name), name), form=f"{encoding}, JSON")
            return
        with delimited_table(text, name, options, labelled=labelled) as table:
            yield replace(table, form=f"{encoding}, {table.form}")
