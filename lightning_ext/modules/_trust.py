"""Find the classes that a checkpoint names. Importing a module runs it, so not just any."""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchmetrics import Metric

from lightning_ext._core import InputError
from lightning_ext.encoders import PretrainedEncoder
from lightning_ext.writers import METRICS_FILE

_DEPENDENCIES = {"lightning", "lightning_ext", "torch", "torchmetrics"}
_SELF_CONTAINED = ("torchmetrics.classification.", "torchmetrics.regression.")  # others download
_FETCHES_MORE = re.compile(r"backbone|timm|auto_map|_implementation$")


def find_class(path: str, *, trusted: bool = True) -> type:
    """Return the class that a checkpoint names. An untrusted one's must be imported already."""
    module, _, name = str(path).rpartition(".")
    is_ours = module.partition(".")[0] == "lightning_ext"
    try:
        if module not in sys.modules:
            _check_import(module, path, trusted=trusted or is_ours)
        imported = import_module(module)
        # Looking a name up can import, too.
        found = getattr(imported, name) if trusted or is_ours else vars(imported)[name]
    except InputError:
        raise
    except (ImportError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint needs the class {path}, which cannot be imported ({error}). "
            "Put it in a module that Python can find."
        ) from error
    if not isinstance(found, type):
        raise InputError(f"The checkpoint names {path} as a class, but it is not one.")
    return found


def _check_import(module: str, path: str, *, trusted: bool) -> None:
    refusal = None
    if "__main__" in module.split("."):
        refusal = "importing a __main__ would run its program"
    elif not trusted:
        refusal = "it is not trusted"
    elif module.partition(".")[0] not in _DEPENDENCIES:
        files = list(_locations(module))
        if run := next((f for file in files for f in file.parents if is_run_folder(f)), None):
            refusal = f"that lies inside the run folder {run}"
        elif files:
            warnings.warn(f"Importing {module} from {files[-1]} for the checkpoint.", stacklevel=2)
    if refusal:
        raise InputError(
            f"The checkpoint needs the class {path}, but may not import {module}: {refusal}. If "
            "you trust that code, import it first, or name the class with --model."
        )


def _locations(module: str) -> Iterator[Path]:
    """Yield where a module and the packages above it lie, without running any of them."""
    top, *inner = module.split(".")
    spec = find_spec(top)
    for part in (*inner, None):
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or ())
        if spec.has_location or folders:
            yield Path(str(spec.origin) if spec.has_location else folders[0]).resolve()
        spec = PathFinder.find_spec(part, folders) if part else None


def is_run_folder(folder: Path) -> bool:
    """Say whether a logger made this folder. A project may hold checkpoints and a config too."""
    is_logged = re.fullmatch(r"version_\d+", folder.name) or (folder / METRICS_FILE).exists()
    return bool(is_logged) and any((folder / n).exists() for n in ("checkpoints", "config.yaml"))


def check_fetches_nothing(cls: type, arguments: Mapping[str, Any]) -> None:
    """Refuse an object of an untrusted checkpoint that may download something when it is made."""
    module = cls.__module__
    fetches = issubclass(cls, Metric) and module.startswith("torchmetrics.")
    fetches = fetches and not module.startswith(_SELF_CONTAINED)
    if issubclass(cls, PretrainedEncoder):
        try:
            fetches = _names_more(json.loads(arguments["architecture"]))
        except (KeyError, TypeError, ValueError):
            fetches = True
    if fetches:
        raise InputError(
            f"The checkpoint is not trusted, and its {cls.__name__} may download what it names. "
            "Pass that argument yourself, or load it as trusted."
        )


def _names_more(config: Any) -> bool:
    """Say whether a Hugging Face configuration asks for other models, kernels or code."""
    return isinstance(config, dict) and any(
        (value and _FETCHES_MORE.search(key) and value not in ("eager", "sdpa"))
        or (key == "model_type" and _FETCHES_MORE.search(str(value)))
        or _names_more(value)
        for key, value in config.items()
    )
