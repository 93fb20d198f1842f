"""What an export's folder holds, and how it comes to be there whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ext._core import InputError, local_path

FORMAT = "lightning-ext-onnx"
GRAPH, TOKENIZER, CONFIG = "model.onnx", "tokenizer.json", "config.json"

_OURS = {GRAPH, f"{GRAPH}.data", TOKENIZER, CONFIG}


@contextmanager
def replacing_folder(location: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of ``location`` if the block succeeds."""
    if (path := local_path(location)) is None:
        raise InputError(f"{location} is not a path. Export to a local folder, and upload that.")
    folder = Path(os.path.realpath(path))
    if folder == Path.cwd():
        raise InputError("The export would replace the current folder. Name a new one in it.")
    _check_replaceable(folder, location)
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", f".{folder.name}.", folder.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for path in new.iterdir():
            with path.open("rb+") as file:  # or a power cut could leave the new name on no data
                os.fsync(file.fileno())
        _check_replaceable(folder, location)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(folder: Path, name: object) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{name} is a file, but an export is a folder. Choose another name.")
    held = sorted(folder.iterdir())
    if _is_export(folder):
        held = [path for path in held if path.name not in _OURS or not path.is_file()]
    if held:
        raise InputError(
            f"{name} holds {held[0].name}, which no export wrote. Choose a new or empty folder."
        )


def _is_export(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CONFIG).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, LookupError, TypeError):
        return False
