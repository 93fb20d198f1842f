"""A folder for each class, with a file for each text."""

import os
from pathlib import Path

from lightning_ext._core import InputError
from lightning_ext.data._formats._files import decode, open_bytes
from lightning_ext.data._formats._table import Table
from lightning_ext.data._limits import MAX_CELL_LENGTH
from lightning_ext.data._notices import counted, listed, warn

_LEFT_BY_SYSTEMS = {"__macosx", "thumbs.db", "desktop.ini"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".parquet", ".arrow"}


def folder_table(folder: Path, name: str, encoding: str | None, *, labelled: bool) -> Table:
    """Read every file, in the order of the paths. Its label is the name of its top folder."""
    files = sorted(_visible_files(folder))
    if labelled:
        files = _in_class_folders(files, name)
    if tables := [file.as_posix() for file in files if file.suffix.lower() in _TABLES]:
        raise InputError(
            f"{name} is a folder, in which each file should be one text, but it holds "
            f"{listed(tables)}. To read a table, name its file."
        )
    rows = ((file.as_posix(), (_text(folder / file, encoding), file.parts[0])) for file in files)
    return Table(name, rows, "file", ["text", "label"], form="a text in each file")


def _visible_files(folder: Path) -> list[Path]:
    """Return the paths within ``folder``, without what systems and editors hide there."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error

    def is_visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _LEFT_BY_SYSTEMS

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        inside = Path(parent).relative_to(folder)
        above = {(folder / each).resolve() for each in inside.parents}
        if Path(parent).resolve() in above:  # a link back up would repeat every text
            folders.clear()
            continue
        folders[:] = filter(is_visible, folders)
        files += [inside / name for name in names if is_visible(name)]
    return files


def _in_class_folders(files: list[Path], name: str) -> list[Path]:
    classes = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    if not classes:
        raise InputError(
            f"{name} is a folder, but holds no folder of texts for each class. Name a file in it, "
            "or put each text in a file such as positive/1.txt."
        )
    if {each.lower() for each in classes} <= _SPLITS:
        raise InputError(
            f"{name} is a folder of splits ({listed(classes)}), but one with a folder for each "
            f"class was expected. Name a split, such as {Path(name, classes[-1])}."
        )
    if loose := [file.name for file in files if len(file.parts) == 1]:
        warn(
            f"{name}: left out {counted(len(loose), 'file')} in no class's folder "
            f"({listed(loose)})."
        )
    return [file for file in files if len(file.parts) > 1]


def _text(path: Path, encoding: str | None) -> str:
    with open_bytes(path) as stream, decode(stream, str(path), encoding) as file:
        text = file.read(MAX_CELL_LENGTH + 1)
    if len(text) > MAX_CELL_LENGTH:
        raise InputError(
            f"{path} is longer than the limit of {MAX_CELL_LENGTH:,} characters for one text. "
            "Shorten it."
        )
    return text
