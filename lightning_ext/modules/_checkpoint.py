"""A LightningModule that its checkpoint alone restores, with ``weights_only=True``."""

import contextlib
import os
import pickle
import warnings
from collections import Counter
from typing import IO, Any, TypeVar

import fsspec
import numpy as np
import torch

from lightning_ext._compat.hooks import HookedModule
from lightning_ext._compat.lightning import cli_arguments
from lightning_ext._utils.arguments import (
    NotStorableError,
    RecordsArguments,
    class_path,
    construct,
    describe,
    describe_argument,
    name_arguments,
)
from lightning_ext._utils.errors import InputError, check_format_version
from lightning_ext._utils.files import check_crc
from lightning_ext._utils.redaction import holds_secret
from lightning_ext.modules._arguments import (
    accepted_by,
    can_rebuild,
    find_class,
    plain_arguments,
    read_hparams,
    rebuild_arguments,
)

SECTION = "lightning_ext"
"""The key of our part of a checkpoint."""

_FORMAT_VERSION = 2  # it added to the sequence models alone, so other modules still write 1
_NOT_FOR_PREDICTION = {"metrics", "optimizer", "lr_scheduler"}

Model = TypeVar("Model", bound="Restorable")
Source = str | os.PathLike[str] | IO[bytes]


def read_checkpoint(
    source: Source, map_location: Any = "cpu", *, weights_only: bool = True
) -> dict[str, Any]:
    """Read a Lightning checkpoint, and say what is wrong with any other file."""
    with contextlib.ExitStack() as stack:
        try:
            is_path = isinstance(source, str | os.PathLike)
            file: Any = (
                stack.enter_context(fsspec.open(str(source), expand=False)) if is_path else source
            )
        except OSError as error:
            raise InputError(f"The checkpoint {source} cannot be opened: {error}") from error
        check_crc(file, source)
        checkpoint = _load(file, source, map_location, weights_only)
    if not isinstance(checkpoint, dict) or not (
        SECTION in checkpoint or checkpoint.get("state_dict")
    ):
        raise InputError(
            f"{source} is not a checkpoint of a lightning_ext module, or of any LightningModule."
        )
    _section(checkpoint, str(source))
    return checkpoint


def _load(file: IO[bytes], source: Source, map_location: Any, weights_only: bool) -> Any:
    start = file.tell()
    try:
        return torch.load(file, map_location, weights_only=weights_only)
    except Exception as error:  # torch raises whatever its unpickler runs into
        if map_location == "cpu":
            unsafe = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
            cause = "holds objects that are unsafe to load" if unsafe else "is cut short or damaged"
            raise InputError(f"{source} {cause}, or is not a checkpoint.") from error
        file.seek(start)
        on_cpu = _load(file, source, "cpu", weights_only)
        if map_location is None:  # it was saved from a device that this machine lacks
            return on_cpu
        raise InputError(
            f"{source} is intact, but cannot be loaded with map_location={map_location!r}: {error}"
        ) from error


def _section(checkpoint: dict[str, Any], name: str = "The checkpoint") -> dict[str, Any]:
    """Return our part of a checkpoint. One that a plain LightningModule saved has none."""
    if SECTION not in checkpoint:
        return {}
    check_format_version(name, checkpoint[SECTION].get("format_version"), _FORMAT_VERSION)
    return dict(checkpoint[SECTION])


class Restorable(HookedModule, RecordsArguments):
    """Records the call that made it, whether or not a subclass calls ``save_hyperparameters``."""

    _stored_arguments: dict[str, Any]
    _left_out: list[str]
    _format_version = 1

    def _record_arguments(self, arguments: dict[str, Any]) -> None:
        """Describe them at once: a constructor may change them, and they may not pickle."""
        cls, stored, left_out = type(self), {}, []
        from_cli, defaults = cli_arguments(cls), name_arguments(cls, (), {})
        for name, value in arguments.items():
            try:
                stored[name] = describe_argument(cls, name, value)
            except NotStorableError:
                if name in from_cli and can_rebuild(name, from_cli[name]):
                    stored[name] = from_cli[name]
                elif value is not defaults.get(name):
                    left_out.append(name)
        for name in [name for name, value in stored.items() if holds_secret(name, value)]:
            if repr(stored.pop(name)) != repr(defaults.get(name)):
                left_out.append(name)
        vars(self).update(_stored_arguments=stored, _left_out=left_out)

    def _current_arguments(self) -> dict[str, Any]:
        raise NotStorableError  # as another module's argument

    def _changed_arguments(self) -> dict[str, Any]:
        """Return the arguments that were changed since construction, as the Tuner does."""
        return {}

    def _run_state(self) -> dict[str, Any]:
        """Return what else belongs in our part of a checkpoint."""
        return {}

    def _restore_run_state(self, section: dict[str, Any]) -> None:
        """Undo `_run_state`."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._before_save(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore_run_state(_section(checkpoint))

    def _before_save(self, checkpoint: dict[str, Any]) -> None:
        if SECTION in checkpoint:
            return
        stored = dict(self._stored_arguments)
        stored |= {k: describe(v) for k, v in self._changed_arguments().items() if k in stored}
        # Where LightningCLI looks. The class is kept apart: a CLI made for one class refuses it.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = stored
        checkpoint[SECTION] = {
            "format_version": self._format_version,
            "class_path": class_path(type(self)),
            "left_out": self._left_out,
            **self._run_state(),
        }
        for name in checkpoint.keys() & {"optimizer_states", "lr_schedulers"}:
            checkpoint[name] = _without_numpy(checkpoint[name])

    def _before_load(self, checkpoint: dict[str, Any]) -> None:
        self._restore_run_state(_section(checkpoint))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls: type[Model],
        checkpoint_path: Source,
        map_location: Any = None,
        hparams_file: str | os.PathLike[str] | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = True,
        trust_checkpoint: bool = True,
        **kwargs: Any,
    ) -> Model:
        """Restore a model, as the class that was saved if that derives from this one.

        A checkpoint from before the class adopted this base loads too, as Lightning would load it.

        Args:
            checkpoint_path: A path, a URL that ``fsspec`` knows, or an open file.
            map_location: As in ``torch.load``. By default the saved CUDA device if this machine
                has it, and otherwise the CPU.
            hparams_file: A YAML or CSV file of constructor arguments, to replace the stored ones.
            strict: Whether the weights' names must match exactly.
            weights_only: ``False`` also loads what your own code put in, from a file you trust.
            trust_checkpoint: ``False``, for other people's files, imports and downloads nothing
                that the file names. Its classes must then be imported already.
            **kwargs: Constructor arguments, which replace the stored ones.
        """
        if map_location is None and not torch.cuda.is_available():
            map_location = "cpu"
        safe = weights_only is not False
        if not safe and not trust_checkpoint:
            raise InputError("weights_only=False can run any code, so it needs a trusted file.")
        checkpoint = read_checkpoint(checkpoint_path, map_location, weights_only=safe)
        if hparams_file is not None:
            saved_class = cls._saved_class(checkpoint, trust_checkpoint)
            stored = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
            stored |= accepted_by(saved_class, read_hparams(hparams_file))
        return cls._from_checkpoint(checkpoint, kwargs, strict, trusted=trust_checkpoint)

    @classmethod
    def _from_checkpoint(
        cls: type[Model],
        checkpoint: dict[str, Any],
        kwargs: dict[str, Any],
        strict: bool | None = None,
        *,
        trusted: bool = True,
    ) -> Model:
        saved_class = cls._saved_class(checkpoint, trusted)
        stored = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if SECTION in checkpoint:
            left_out = checkpoint[SECTION]["left_out"]
            missing = [name for name in left_out if name not in {*kwargs, *stored}]
            _check_left_out(missing, name_arguments(saved_class, (), {}))
        else:
            stored = plain_arguments(saved_class, checkpoint, kwargs)
        stored = {name: value for name, value in stored.items() if name not in kwargs}

        arguments = rebuild_arguments(saved_class, stored, trusted=trusted) | kwargs
        try:
            model = construct(saved_class, arguments)
        except TypeError as error:
            if not any(f"argument '{name}'" in str(error) for name in stored):
                raise
            raise InputError(
                f"The checkpoint does not fit {saved_class.__name__}: {error}"
            ) from error
        # What only LightningCLI could describe must reach this model's checkpoints too.
        if SECTION in checkpoint:
            stored = {name: v for name, v in stored.items() if not holds_secret(name, v)}
            model._stored_arguments |= stored
            model._left_out = [name for name in model._left_out if name not in stored]
        model._before_load(checkpoint)
        weights = checkpoint["state_dict"]
        if "_extra_state" in weights:  # the sizes, which a subclass's own layers may need
            model.set_extra_state(weights["_extra_state"])
        model.configure_model()
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(weights, strict=model.strict_loading if strict is None else strict)
        devices = (w.device for w in weights.values() if isinstance(w, torch.Tensor))
        return model.to(next((device for device in devices if device.type != "cpu"), "cpu"))

    @classmethod
    def _saved_class(cls: type[Model], checkpoint: dict[str, Any], trusted: bool) -> type[Model]:
        path = checkpoint[SECTION]["class_path"] if SECTION in checkpoint else cls.__name__
        if path.rpartition(".")[2] == cls.__name__:
            return cls  # it may have moved, or have been defined in a script
        saved = find_class(path, trusted=trusted)
        if issubclass(saved, cls):
            return saved
        if issubclass(cls, saved):
            return cls
        raise InputError(f"The checkpoint holds a {path}, which is not a {cls.__name__}.")


def _without_numpy(value: Any) -> Any:
    """Return an optimizer's or a scheduler's state with plain numbers, which load safely."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) in (dict, Counter):
        return type(value)({_without_numpy(k): _without_numpy(v) for k, v in value.items()})
    return value


def _check_left_out(names: list[str], defaults: dict[str, Any]) -> None:
    if not names:
        return
    message = (
        f"The checkpoint could not store the argument {', '.join(names)}. Pass it again: "
        f"load_from_checkpoint(path, {', '.join(f'{name}=...' for name in names)}), "
        f"or --model.{names[0]} on the command line."
    )
    # An optional key or token is usually looked up in the environment when it is not given.
    optional = {n for n in names if holds_secret(n, "x") and defaults.get(n, True) in (None, "")}
    if not (_NOT_FOR_PREDICTION | optional).issuperset(names):
        raise InputError(message)
    warnings.warn(message + (" Predictions do not need it." if not optional else ""), stacklevel=4)
