"""Tell a table with a text in each row from the files of words that a tagger otherwise reads."""

from pathlib import Path
from statistics import fmean

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold
from lightning_ext.data._formats._sources import open_table
from lightning_ext.data._guessing._layout import lay_out
from lightning_ext.data._notices import silence
from lightning_ext.data._options import TableOptions

_BINARY, _DELIMITED = {".parquet", ".pq", ".xlsx"}, {".csv", ".tsv"}
_ONE_WORD = {"word", "token", "form"}


def is_table_of_texts(path: Path, encoding: str | None) -> bool:
    """Say whether a file is named as a table, and has a named column of whole texts."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & _BINARY or not suffixes & _DELIMITED:
        return bool(suffixes & _BINARY)
    options = TableOptions(encoding=encoding)
    try:
        with silence(), open_table(path, str(path), options, labelled=False) as table:
            layout, _ = lay_out(table, options, None)
    except InputError:  # the reader of lines judges it
        return False
    has_words = any(fold(column.name) in _ONE_WORD for column in layout.columns)
    spaced = fmean([" " in value for value in layout.text.values] or [0])
    return layout.header is not None and not has_words and spaced >= 0.5
