"""With ``--ckpt_path``, the model, the kind of data and the settings come from the checkpoint."""

import argparse
import contextlib
import os
import pkgutil
import re
import signal
import threading
import warnings
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_ext import data
from lightning_ext._compat.lightning import callbacks_of
from lightning_ext._compat.loop import stop_as_on_sigterm
from lightning_ext._migrations import stamp, upgrade_settings
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.files import local_path, read_file
from lightning_ext._utils.redaction import holds_secret
from lightning_ext.modules import SECTION, MaskedLossModule, TokenClassifier, find_class, restore

DEFAULT_MODEL = {"class_path": "lightning_ext.SequenceClassifier"}

CONFIG_FILE = "config.yaml"

_KEY = "lightning_ext_settings"
_FOR_ANY_FILE = ("batch_size", "max_length", "group_by_length", "num_workers")
_SHAPE_THE_WEIGHTS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "max_epochs",
    "max_steps",
    "precision",
    "val_check_interval",
)


def peek(arguments: list[str]) -> str | None:
    """Return ``--ckpt_path``, before the arguments can be parsed in full."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ckpt_path", nargs="?")
    path = parser.parse_known_args(arguments)[0].ckpt_path
    if path in ("best", "last") and not Path(path).exists():
        raise InputError(f"--ckpt_path needs a path, such as RUN_FOLDER/checkpoints/{path}.ckpt.")
    if path and Path(path).is_dir():
        inside = sorted(Path(path).glob("*.ckpt")) or sorted(Path(path).glob("checkpoints/*.ckpt"))
        example = inside[0] if inside else "RUN_FOLDER/checkpoints/best.ckpt"
        raise InputError(
            f"--ckpt_path is the folder {path}, but must be a file, such as {example}."
        )
    return None if path == "null" else path


def data_class(checkpoint: dict[str, Any], arguments: list[str]) -> str:
    """Return the DataModule to assume: the checkpoint's if it is ours, or else the model's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model", "--model.class_path", nargs="?")
    parser.add_argument("--config", "-c", nargs="?", action="append", default=[])
    parser.add_argument("--data.train", dest="features", nargs="?")
    given = parser.parse_known_args(arguments)[0]
    stored = checkpoint.get(SECTION, {}).get("class_path")
    name = "FeatureSequenceData" if given.features else "TextClassificationData"
    if _is_tagger(stored or given.model or _model_in(given.config), imports=not stored):
        name = "TokenClassificationData"
    return f"lightning_ext.data.{next((own for own in data.__all__ if own in checkpoint), name)}"


def _model_in(configs: list[str]) -> Any:
    """Return the model that the last of some YAML files names. The real parser reports faults."""
    for path in reversed(configs):
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, yaml.YAMLError):
            model = yaml.safe_load(Path(path).read_bytes())["model"]
            return model if isinstance(model, str) else model["class_path"]
    return None


def _is_tagger(class_path: object, *, imports: bool) -> bool:
    if _class_name(class_path) == TokenClassifier.__name__:
        return True
    if imports:  # what the user has named, which the real parser imports anyway
        with contextlib.suppress(ImportError, ValueError, AttributeError, TypeError):
            return issubclass(pkgutil.resolve_name(str(class_path)), TokenClassifier)
    return False


def restore_model(
    checkpoint: dict[str, Any], config: Namespace, *, trusted: bool
) -> MaskedLossModule:
    """Load the model, and warn about each setting that the checkpoint overrules.

    Args:
        checkpoint: What was read from ``--ckpt_path``.
        config: The parsed ``--model`` arguments.
        trusted: Whether what the checkpoint names may be imported and downloaded.
    """
    parser = ArgumentParser()
    parser.add_argument("--model", type=MaskedLossModule, default=DEFAULT_MODEL)
    changed = yaml.safe_load(parser.dump(Namespace(model=config), skip_default=True))
    given = changed.get("model", {})
    if SECTION not in checkpoint:
        return _adopt_plain(checkpoint, config, given, trusted)
    stored, left_out = checkpoint["hyper_parameters"], checkpoint[SECTION]["left_out"]
    arguments = given.get("init_args", {})
    ignored = [
        f"--model.{name}"
        for name, value in arguments.items()
        if name not in left_out and not _agrees(value, stored.get(name))
    ]
    if not _agrees(given, {**given, "class_path": checkpoint[SECTION]["class_path"]}):
        ignored.insert(0, "--model")
    if ignored:
        warnings.warn(
            f"Ignoring {', '.join(ignored)}: the model comes from the checkpoint.", stacklevel=1
        )
    again = _instantiated(config, [name for name in left_out if name in arguments])
    return _load(MaskedLossModule, checkpoint, again, trusted)


def _adopt_plain(
    checkpoint: dict[str, Any], config: Namespace, given: dict[str, Any], trusted: bool
) -> MaskedLossModule:
    """Load a plain LightningModule's checkpoint, which does not say what class it is for."""
    if _class_name(config.class_path) == _class_name(DEFAULT_MODEL["class_path"]):
        raise InputError(
            "--ckpt_path is not a checkpoint of a lightning_ext module. If it is from before your "
            "class adopted MaskedLossModule, name that class with --model."
        )
    cls: Any = find_class(config.class_path)
    arguments = _instantiated(config, list(given.get("init_args", {})))
    return _load(cls, checkpoint, arguments, trusted)


def _load(
    cls: Any, checkpoint: dict[str, Any], arguments: dict[str, Any], trusted: bool
) -> MaskedLossModule:
    try:
        model: MaskedLossModule = restore(cls, checkpoint, arguments, trusted=trusted)
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        found = " ".join(str(error).split())
        raise InputError(f"The checkpoint's weights do not fit its model. {found}") from error
    return model


def _instantiated(config: Namespace, names: list[str]) -> dict[str, Any]:
    """Return some of the ``--model`` arguments, as objects."""
    if not names:
        return {}
    parser = ArgumentParser()
    cls = find_class(config.class_path)
    parser.add_class_arguments(cls, "model", instantiate=False, fail_untyped=False)
    chosen = Namespace({name: config.init_args[name] for name in names})
    return dict(vars(parser.instantiate_classes(Namespace(model=chosen)).model))


def _agrees(given: Any, stored: Any) -> bool:
    """Say whether all that is given is also stored. A class may go by several paths."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(
            _class_name(value) == _class_name(stored.get(key))
            if key == "class_path"
            else _agrees(value, stored.get(key))
            for key, value in given.items()
        )
    return given is None or bool(given == (list(stored) if isinstance(stored, tuple) else stored))


def _class_name(path: object) -> str:
    return str(path).rpartition(".")[2]


def exists(location: str) -> bool:
    """Say whether anything is at a path or a URL."""
    return bool(get_filesystem(location).exists(location))


def folder_above(checkpoint: str) -> str:
    """Return the run's folder, if the checkpoint lies where ``fit`` has put it."""
    local = local_path(checkpoint)
    return str(local.resolve().parent.parent) if local else checkpoint.rsplit("/", 2)[0]


def earlier_settings(checkpoint: dict[str, Any], path: str | None) -> dict[str, Any]:
    """Return what `Resumable` has stored, or else the like from the run's ``config.yaml``."""
    if (stored := checkpoint.get(_KEY)) is not None:
        return _plain_settings(upgrade_settings(stored))
    config = read_file(f"{folder_above(path)}/{CONFIG_FILE}") if path else None
    try:
        return _plain_settings(yaml.safe_load(config)) if config else {}
    except (yaml.YAMLError, AttributeError):  # another program's file
        return {}


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out secrets, and any class to build, as the file may be someone else's."""

    def plain(named: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in named.items()
            if all(isinstance(v, int | float | str) for v in _listed(value))
            and not holds_secret(name, value)
        }

    data, trainer = settings.get("data") or {}, settings.get("trainer") or {}
    return {
        "data": {
            "class_path": data.get("class_path"),
            "init_args": plain(data.get("init_args", {})),
        },
        "trainer": plain({name: trainer.get(name) for name in _SHAPE_THE_WEIGHTS}),
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def data_to_keep(earlier: dict[str, Any], arguments: list[str], default: str) -> dict[str, Any]:
    """Return the default of ``--data``. With another training file, it names no other files."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-c", nargs="?")
    parser.add_argument("--data", "--data.class_path", nargs="?", default=default)
    flags = (f"--data.{n}{name}" for n in ("", "init_args.") for name in ("train", "train_file"))
    parser.add_argument(*flags, dest="train", nargs="?")
    given, data = parser.parse_known_args(arguments)[0], earlier.get("data", {})
    is_same_class = str(data.get("class_path")).split(".")[-1] == str(given.data).split(".")[-1]
    if not is_same_class or (given.config and given.data == default):
        return {"class_path": default}
    kept = data["init_args"]
    train = Path(str(kept.get("train_file", kept.get("train"))))
    if given.config or (given.train and Path(given.train).resolve() != train.resolve()):
        kept = {name: value for name, value in kept.items() if name in _FOR_ANY_FILE}
    return {"class_path": given.data, "init_args": kept}


def updated(earlier: dict[str, Any], now: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Return a resumed run's configuration. Without ``--config``, only what was given changes."""
    flags = {re.split("[=+]", argument)[0] for argument in arguments}
    if flags.isdisjoint({"--config", "-c", "--trainer"}):
        trainer = {
            name: value for name, value in now["trainer"].items() if f"--trainer.{name}" in flags
        }
        given = {
            name: value for name, value in now.items() if name == "data" or f"--{name}" in flags
        }
        now = given | {"trainer": earlier.get("trainer", {}) | trainer}
    return earlier | now | {"ckpt_path": None}  # so that it still repeats the run from nothing


def warn_of_dropped(earlier: dict[str, Any], settings: dict[str, Any]) -> None:
    """Name the Trainer's settings that the run had, and that are now left out."""
    now = _plain_settings(settings)["trainer"]
    dropped = [
        f"--trainer.{name} {value}"
        for name, value in earlier.get("trainer", {}).items()
        if now.get(name) != value and now.get(name) in (None, 1, -1)  # Lightning's defaults
    ]
    if dropped:
        warnings.warn(
            f"The checkpoint's run had {' '.join(dropped)}, and this one has not. To keep all of "
            f"its settings, pass its {CONFIG_FILE} to --config.",
            stacklevel=1,
        )


class Resumable(Callback):
    """Stores the settings, stops all ranks after one batch on SIGTERM, and keeps a stop stopped."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = stamp("checkpoint") | _plain_settings(settings)
        self.signalled = False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self._settings

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for stopper in early_stoppers(trainer):  # Lightning would put the earlier patience back
            if state := checkpoint.get("callbacks", {}).get(stopper.state_key):
                state["patience"] = stopper.patience
        for saver in trainer.checkpoint_callbacks:
            state = checkpoint.get("callbacks", {}).get(saver.state_key)
            if state and isinstance(saver, ModelCheckpoint):
                state |= _moved(state, str(saver.dirpath))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= any(map(is_out_of_patience, early_stoppers(trainer)))
        # Lightning's handler calls a collective wherever the signal finds it, which hangs the
        # ranks. It puts the original one back when the fit ends.
        if trainer.world_size > 1 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note_signal)

    def _note_signal(self, *_: Any) -> None:
        self.signalled = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # With several ranks, Lightning waits for the device here anyway.
        if trainer.world_size > 1 and trainer.strategy.reduce_boolean_decision(
            self.signalled, all=False
        ):
            stop_as_on_sigterm(trainer)


def _moved(state: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return a checkpoint callback's paths in a run folder that was moved, or is spelt another way.

    Lightning would forget its best score, and then overwrite the best checkpoint with a worse one.
    """

    def here(path: str) -> str:
        return path and os.path.join(folder, Path(path).name)  # noqa: PTH118

    if state["best_model_path"] and not exists(here(state["best_model_path"])):
        return {}
    names = ("best_model_path", "kth_best_model_path", "last_model_path")
    paths = {name: here(state[name]) for name in names}
    best = {here(path): score for path, score in state["best_k_models"].items()}
    return paths | {"best_k_models": best, "dirpath": folder}


def early_stoppers(trainer: Trainer) -> list[EarlyStopping]:
    """Return the Trainer's ``EarlyStopping`` callbacks."""
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, EarlyStopping)]


def is_out_of_patience(stopper: EarlyStopping) -> bool:
    """Say whether its score has failed to improve for as long as it waits."""
    return stopper.wait_count >= max(stopper.patience, 1)
