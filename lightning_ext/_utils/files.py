"""Write a file so that readers see the old one or the whole new one, here or on a remote store."""

import os
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import fsspec

from lightning_ext._utils.errors import InputError


def local_path(location: object) -> Path | None:
    """Return a path on this machine, or ``None`` for a URL of a remote store."""
    if not isinstance(location, str | os.PathLike):
        return None
    path = os.fspath(location).removeprefix("file://")
    return None if "://" in path else Path(path).expanduser()


def read_file(location: str) -> bytes | None:
    """Return what is at a path or a URL, if anything."""
    try:
        with fsspec.open(str(local_path(location) or location), expand=False) as file:
            return bytes(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_file(location: str, content: bytes) -> None:
    """Replace what is at a path or a URL."""
    if (path := local_path(location)) is None:
        with fsspec.open(location, "wb", expand=False) as file:
            file.write(content)
        return
    with replacing(path) as partial:
        partial.write_bytes(content)


def can_append(folder: str) -> bool:
    """Say whether a folder's store adds to a file when asked. Some overwrite it instead."""
    if local_path(folder):
        return True
    store, path = fsspec.core.url_to_fs(f"{folder}/.append-{uuid.uuid4().hex}")
    store.makedirs(path.rpartition("/")[0], exist_ok=True)
    store.pipe_file(path, b"1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with store.open(path, "ab") as file:
                file.write(b"2")
        return bool(store.cat_file(path) == b"12")
    except (NotImplementedError, OSError, ValueError):
        return False
    finally:
        with suppress(OSError):  # a bucket may forbid it
            store.rm_file(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside ``path`` to write to, which takes its place if the block succeeds.

    A link is followed. A pipe or a device is written to, and not replaced.
    """
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        yield partial
        with partial.open("rb+") as file:  # or a power cut could leave the new name on no data
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_crc(file: IO[bytes], name: object) -> None:
    """Refuse a file from ``torch.save`` that has changed since. Torch itself never looks."""
    start = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            # Torch can be told to write no checksums.
            damaged = any(member.CRC for member in archive.infolist()) and archive.testzip()
    except zipfile.BadZipFile:
        damaged = False  # cut short, or of the older format: loading will tell
    finally:
        file.seek(start)
    if damaged:
        raise InputError(f"{name} is cut short or damaged: the checksum of {damaged} is wrong.")
