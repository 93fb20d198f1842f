"""Any source of rows as a ``Table``. A file's format is told by its content."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_ext.data._column_names import USUAL_NAMES
from lightning_ext.data._formats._delimited import delimited_table
from lightning_ext.data._formats._files import decode, open_bytes, peek
from lightning_ext.data._formats._folders import folder_table
from lightning_ext.data._formats._json import is_json, json_records
from lightning_ext.data._formats._parquet import parquet_table
from lightning_ext.data._formats._records import Fields, json_table, python_table
from lightning_ext.data._formats._table import Table
from lightning_ext.data._formats._xlsx import workbook_table
from lightning_ext.data._options import TableOptions

Source = str | os.PathLike | Iterable[Any]  # type: ignore[type-arg]  # jsonargparse needs it bare


def as_path(source: Source | None) -> Path | None:
    """Return a source's path, or ``None`` if it is not a file."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


@contextmanager
def open_table(
    source: Source,
    name: str,
    options: TableOptions,
    *,
    labelled: bool,
    late: Sequence[str] = (),
    wanted: Iterable[str] = (),
) -> Iterator[Table]:
    """Open a file or a folder, or wrap rows that are in memory.

    ``wanted`` are the folded names of fields to look out for, besides the usual and the chosen.

    Raises:
        LateFieldError: While the rows are read. Open the source again, with the field in ``late``.
    """
    path, fields = as_path(source), Fields(late, USUAL_NAMES | options.names | set(wanted))
    if path is None:
        yield python_table(source, name, fields)
        return
    if path.is_dir():
        yield folder_table(path, name, options.encoding, labelled=labelled)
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
            table = json_table(json_records(text, name), name, fields)
            yield replace(table, form=f"{encoding}, JSON")
            return
        with delimited_table(text, name, options, labelled=labelled) as table:
            yield replace(table, form=f"{encoding}, {table.form}")
