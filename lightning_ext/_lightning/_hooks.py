"""A LightningModule with hooks at the points where Lightning has no public one."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_ext._core import KeepingHostCopies
from lightning_ext._lightning._private import callbacks_of, private
from lightning_ext._lightning._twins import explain_in_twin_trainer


class HookedModule(LightningModule):
    """Its hooks run whatever a subclass does with the public ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        explain_in_twin_trainer()

    def _on_attach(self, trainer: Trainer) -> None:
        """Called as a Trainer takes the module, before any hook of a fit, test or other run."""

    def _after_configure_model(self) -> None:
        """Called before a checkpoint is restored, and before the optimizers are made."""

    def _before_load(self, checkpoint: dict[str, Any]) -> None:
        """Called before ``on_load_checkpoint``."""

    def _before_save(self, checkpoint: dict[str, Any]) -> None:
        """Called before ``on_save_checkpoint``, also for weights alone, which no callback sees."""

    @LightningModule.trainer.setter  # type: ignore[attr-defined, untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer) and trainer.lightning_module is self:  # and not a part
            _install_hooks(trainer)
            self._on_attach(trainer)

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        # The public transfer hooks will not do: a DataModule's replace them.
        stays = (device or self.device).type == "cpu"
        with nullcontext() if stays else KeepingHostCopies():
            return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute, or method, for a while."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)


def put_first(trainer: Trainer, callback: Callback) -> None:
    """Make a callback the first that the Trainer calls, and the only one of its class."""
    remove_callbacks(trainer, type(callback))
    vars(trainer)["callbacks"].insert(0, callback)


def remove_callbacks(trainer: Trainer, kind: type) -> None:
    """Remove a class's callbacks. The list is replaced, so one of their own hooks may ask."""
    vars(trainer)["callbacks"] = [c for c in callbacks_of(trainer) if not isinstance(c, kind)]


@private
def _install_hooks(trainer: Trainer) -> None:
    LightningModule._apply_batch_transfer_handler  # noqa: B018  # or the override is never called
    checkpoints, data = trainer._checkpoint_connector, trainer._data_connector
    for owner, name, wrapper in (
        (checkpoints, "_restore_modules_and_callbacks", _restore_all),
        (checkpoints, "restore_model", _restore_model),
        (checkpoints, "dump_checkpoint", _dump),
        (data, "_resolve_sampler", _resolve_sampler),
    ):
        # A partial and not a closure, because spawning strategies pickle the Trainer.
        setattr(owner, name, partial(wrapper, owner, getattr(type(owner), name)))


def _hooked(connector: Any) -> HookedModule | None:
    module = connector.trainer.lightning_module  # a Trainer may be used again, for any module
    return module if isinstance(module, HookedModule) else None


def _restore_all(connector: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if (module := _hooked(connector)) is not None:
        module._after_configure_model()
    original(connector, *args, **kwargs)


def _restore_model(connector: Any, original: Callable[..., None]) -> None:
    if (module := _hooked(connector)) is not None and (checkpoint := _loaded(connector)):
        module._before_load(checkpoint)
    original(connector)


@private
def _loaded(connector: Any) -> Any:
    return connector._loaded_checkpoint


def _dump(connector: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (module := _hooked(connector)) is None:
        return original(connector, *args, **kwargs)
    # The checkpoint is made and handed to the hook within one method, so stand in for the hook.
    with replaced(module, "on_save_checkpoint", partial(_save, module, module.on_save_checkpoint)):
        return original(connector, *args, **kwargs)


def _save(module: HookedModule, hook: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
    module._before_save(checkpoint)
    hook(checkpoint)


def _resolve_sampler(
    connector: Any, original: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any = None
) -> Any:
    # The sampler for prediction fails if a rank gets no row. The usual one repeats a row instead,
    # which `without_repeats` cuts from the output.
    trainer = connector.trainer
    if trainer.predicting and trainer.world_size > 1 and _hooked(connector) is not None:
        rows = dataloader.sampler
        if isinstance(rows, Sized) and 0 < len(rows) < trainer.world_size:
            mode = None
    return original(connector, dataloader, shuffle, mode)
