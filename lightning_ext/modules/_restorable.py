"""A LightningModule that its checkpoint alone restores, with ``weights_only=True``."""

import contextlib
import os
import pickle
import warnings
from typing import IO, Any, TypeVar

import fsspec
import torch
from lightning.pytorch import LightningModule

from lightning_ext._core import InputError, check_format_version, construct, name_arguments
from lightning_ext._lightning import cli_arguments
from lightning_ext.modules._serialise import (
    NotStorableError,
    can_rebuild,
    class_path,
    describe,
    find_class,
    rebuild_arguments,
)

SECTION = "lightning_ext"
"""The key of our part of a checkpoint."""

_FORMAT_VERSION = 1
_NOT_FOR_PREDICTION = {"metrics", "optimizer", "lr_scheduler"}

Model = TypeVar("Model", bound="Restorable")
Source = str | os.PathLike[str] | IO[bytes]


def read_checkpoint(
    source: Source, map_location: Any = "cpu", *, weights_only: bool = True
) -> dict[str, Any]:
    """Read a checkpoint of one of our modules, and say what is wrong with any other file."""
    with contextlib.ExitStack() as stack:
        try:
            is_path = isinstance(source, str | os.PathLike)
            file = (
                stack.enter_context(fsspec.open(str(source), expand=False)) if is_path else source
            )
        except OSError as error:
            raise InputError(f"The checkpoint {source} cannot be opened: {error}") from error
        try:
            checkpoint = torch.load(file, map_location, weights_only=weights_only)
        except Exception as error:  # torch raises whatever its unpickler runs into
            unsafe = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
            cause = "holds objects that are unsafe to load" if unsafe else "is cut short or damaged"
            raise InputError(f"{source} {cause}, or is not a checkpoint.") from error
    if not isinstance(checkpoint, dict) or SECTION not in checkpoint:
        raise InputError(f"{source} is not a checkpoint of a lightning_ext module.")
    check_format_version(str(source), checkpoint[SECTION].get("format_version"), _FORMAT_VERSION)
    return checkpoint


class Restorable(LightningModule):
    """Records the call that made it, whether or not a subclass calls ``save_hyperparameters``."""

    _stored_arguments: dict[str, Any]
    _left_out: list[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        stored, left_out, from_cli = {}, [], cli_arguments(cls)
        for name, value in name_arguments(cls, args, kwargs).items():
            try:
                stored[name] = describe(value)
            except NotStorableError:
                if name in from_cli and can_rebuild(name, from_cli[name]):
                    stored[name] = from_cli[name]
                elif value is not name_arguments(cls, (), {}).get(name):
                    left_out.append(name)
        vars(module).update(_stored_arguments=stored, _left_out=left_out)
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Where LightningCLI looks. The class is kept apart: a CLI made for one class refuses it.
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = dict(self._stored_arguments)
        checkpoint[SECTION] = {
            "format_version": _FORMAT_VERSION,
            "class_path": class_path(type(self)),
            "left_out": self._left_out,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        version = checkpoint.get(SECTION, {}).get("format_version")
        check_format_version("The checkpoint", version, _FORMAT_VERSION)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls: type[Model],
        checkpoint_path: Source,
        map_location: Any = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **kwargs: Any,
    ) -> Model:
        """Restore a model, as the class that was saved if that derives from this one.

        Args:
            checkpoint_path: A path, a URL that ``fsspec`` knows, or an open file.
            map_location: As in ``torch.load``. Without CUDA, the default is the CPU.
            strict: Whether the weights' names must match exactly.
            weights_only: ``False`` also loads what your own code put in, from a file you trust.
            **kwargs: Constructor arguments, in place of the stored ones.
        """
        if map_location is None and not torch.cuda.is_available():
            map_location = "cpu"
        safe = weights_only is not False
        checkpoint = read_checkpoint(checkpoint_path, map_location, weights_only=safe)
        return cls._from_checkpoint(checkpoint, kwargs, strict)

    @classmethod
    def _from_checkpoint(
        cls: type[Model],
        checkpoint: dict[str, Any],
        kwargs: dict[str, Any],
        strict: bool | None = None,
    ) -> Model:
        stored = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        saved_class = cls._choose_class(checkpoint[SECTION]["class_path"])
        _check_left_out([name for name in checkpoint[SECTION]["left_out"] if name not in kwargs])
        stored = {name: value for name, value in stored.items() if name not in kwargs}

        model = construct(saved_class, rebuild_arguments(saved_class, stored) | kwargs)
        # What only LightningCLI could describe must reach this model's checkpoints too.
        model._stored_arguments |= stored
        model._left_out = [name for name in model._left_out if name not in stored]
        weights = checkpoint["state_dict"]
        if "_extra_state" in weights:  # the sizes, which a subclass's own layers may need
            model.set_extra_state(weights["_extra_state"])
        model.configure_model()
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(weights, strict=model.strict_loading if strict is None else strict)
        devices = (w.device for w in weights.values() if isinstance(w, torch.Tensor))
        return model.to(next((device for device in devices if device.type != "cpu"), "cpu"))

    @classmethod
    def _choose_class(cls: type[Model], path: str) -> type[Model]:
        if path.rpartition(".")[2] == cls.__name__:
            return cls  # it may have moved, or have been defined in a script
        saved = find_class(path)
        if issubclass(saved, cls):
            return saved
        if issubclass(cls, saved):
            return cls
        raise InputError(f"The checkpoint holds a {path}, which is not a {cls.__name__}.")


def _check_left_out(names: list[str]) -> None:
    if not names:
        return
    message = (
        f"The checkpoint could not store the argument {', '.join(names)}. Pass it again: "
        f"load_from_checkpoint(path, {', '.join(f'{name}=...' for name in names)}), "
        f"or --model.{names[0]} on the command line."
    )
    if not _NOT_FOR_PREDICTION.issuperset(names):
        raise InputError(message)
    warnings.warn(f"{message} Predictions do not need it.", stacklevel=4)
