"""Excel workbooks, which need the ``tables`` extra."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from lightning_ext._core import InputError, require
from lightning_ext.data._cells import preview
from lightning_ext.data._column_names import USUAL_NAMES, fold
from lightning_ext.data._formats._table import Row, Table, parsing
from lightning_ext.data._limits import MAX_WORKBOOK_BYTES
from lightning_ext.data._notices import listed
from lightning_ext.data._options import TableOptions

_EXCEL_ROWS = 1_048_576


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
    with parsing(name, "workbook"), warnings.catch_warnings():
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

    with parsing(name, "workbook"):
        sheet.reset_dimensions()  # some programs declare too few rows, which would be lost
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > _EXCEL_ROWS:
                raise InputError(f"{name} has more rows than Excel allows. Save it as CSV.")
            yield number, [as_shown(cell) for cell in row]
