"""Write a file so that readers see the old one or the whole new one, and notice damage."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lightning_ext._core._errors import InputError


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a path beside ``path`` to write to, which takes its place if the block succeeds.

    Args:
        path: A link is followed. A pipe or a device is written to, and not replaced.
        private: Only the owner may read it.
    """
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if private else 0o666)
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
