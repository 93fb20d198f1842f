"""Excel workbooks and Parquet files, which need the ``tables`` extra."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

from lightning_ext._core import InputError, require
from lightning_ext.data._cells import Row, Table, preview
from lightning_ext.data._limits import MAX_UNPACKED_BYTES, MAX_WORKBOOK_BYTES
from lightning_ext.data._names import USUAL_NAMES, fold
from lightning_ext.data._notices import listed
from lightning_ext.data._options import TableOptions

_EXCEL_ROWS = 1_048_576


@contextmanager
def _parsing(name: str, what: str) -> Iterator[None]:
    """Turn a parser's failure into a message. On damaged files they raise errors of any type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise InputError(f"{name} is not a readable {what} ({reason}). Save it again.") from error


def workbook_table(stream: IO[bytes], name: str, options: TableOptions) -> Table:
    """Read the sheet that holds the examples. Formulas give their last computed values."""
    members = zipfile.ZipFile(stream).infolist()
    if not any(member.filename.endswith("workbook.xml") for member in members):
        raise InputError(
            f"{name} is a zip file but not an xlsx workbook: it holds "
            f"{listed([member.filename for member in members])}. Unpack it, or save it as xlsx."
        )
    size = sum(member.file_size for member in members)  # zipfile reads no more than is declared
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{name} unpacks to {size // 2**20:,} MiB, and the limit for a workbook is "
            f"{MAX_WORKBOOK_BYTES // 2**20} MiB. Save the sheet as CSV."
        )
    # With defusedxml installed, openpyxl refuses XML entities that expand without bound.
    require("defusedxml", extra="tables", purpose="Reading a workbook")
    openpyxl = require("openpyxl", extra="tables", purpose="Reading a workbook")
    with _parsing(name, "workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not used here
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    sheet = _choose_sheet(book.worksheets, name, options)
    return Table(name, _sheet_rows(sheet, name), "row", form=f"sheet {sheet.title!r}")


def _choose_sheet(sheets: list[Any], name: str, options: TableOptions) -> Any:
    titles = listed([repr(sheet.title) for sheet in sheets], most=20)
    if options.sheet is not None:
        for sheet in sheets:
            if fold(sheet.title) == fold(options.sheet):
                return sheet
        raise InputError(f"{name} has no sheet {options.sheet!r}. Set sheet to one of {titles}.")
    scores = [_promise(sheet, name, USUAL_NAMES | options.names) for sheet in sheets]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores)[0]:
        raise InputError(f"{name} has several sheets with data. Set sheet to one of {titles}.")
    return best[0]


def _promise(sheet: Any, name: str, names: set[str]) -> tuple[bool, ...]:
    """Rank a sheet: it is not empty, is visible, has a known header, and has several columns."""
    rows = [[preview(cell) for cell in row] for _, row in islice(_sheet_rows(sheet, name), 100)]
    rows = [[cell for cell in row if cell] for row in rows if any(row)]
    named = any(fold(cell) in names for row in rows[:10] for cell in row)
    wide = sum(len(row) > 1 for row in rows) > 1
    return bool(rows), sheet.sheet_state == "visible", named, wide


def _sheet_rows(sheet: Any, name: str) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    def as_shown(cell: Any) -> Any:
        if isinstance(cell, str) and "_x" in cell:
            return unescape(cell)  # Excel stores a carriage return as _x000D_
        return str(cell).upper() if isinstance(cell, bool) else cell

    with _parsing(name, "workbook"):
        sheet.reset_dimensions()  # some programs declare too few rows, which would be lost
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > _EXCEL_ROWS:
                raise InputError(f"{name} has more rows than Excel allows. Save it as CSV.")
            yield number, [as_shown(cell) for cell in row]


def parquet_table(stream: IO[bytes], name: str) -> Table:
    """Read a Parquet file a few rows at a time."""
    parquet = require("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    with _parsing(name, "Parquet file"):
        file = parquet.ParquetFile(stream)
        sizes = [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]
    if max(sizes, default=0) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} has a row group that unpacks to {max(sizes) // 2**20:,} MiB, and the limit is "
            f"{MAX_UNPACKED_BYTES // 2**20:,} MiB. Write it with a smaller row_group_size."
        )

    def rows() -> Iterator[tuple[Any, ...]]:
        with _parsing(name, "Parquet file"):
            for batch in file.iter_batches(batch_size=256):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    return Table(name, enumerate(rows(), 1), "row", file.schema_arrow.names, form="Parquet")
