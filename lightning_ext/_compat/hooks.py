"""Hooks at the points where Lightning has no public one."""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_ext._compat.lightning import callbacks_of, current_step, private
from lightning_ext._compat.namespaces import explain_in_twin_trainer
from lightning_ext._utils.devices import KeepingHostCopies

_SKIPPED = "_lightning_ext_skipped_step"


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


class _Refused(BaseException):
    """Leaves an optimizer's ``step`` from within its closure."""


def gate_steps(
    trainer: Trainer, admits: Callable[[Optimizer], bool]
) -> AbstractContextManager[None]:
    """Ask before each optimizer step, once its gradients are there.

    A step that is refused never happens: no hook, no clipping, no ``GradScaler`` and no optimizer
    sees it. Taking the gradients away would not do, as each of those makes something of that.
    """
    plugin = trainer.precision_plugin
    return replaced(plugin, "optimizer_step", partial(_step, plugin.optimizer_step, admits))


def _step(
    original: Callable[..., Any],
    admits: Callable[[Optimizer], bool],
    optimizer: Optimizer,
    model: Any,
    closure: Callable[[], Any],
    **kwargs: Any,
) -> Any:
    was_asked = False

    def asking() -> Any:
        nonlocal was_asked
        loss = closure()
        if not was_asked and not admits(optimizer):  # LBFGS has moved by its second call
            raise _Refused
        was_asked = True
        return loss

    with suppress(_Refused):
        return original(optimizer, model=model, closure=asking, **kwargs)


@private
def watch_clipping(
    trainer: Trainer, watcher: Callable[[Optimizer], None]
) -> AbstractContextManager[None]:
    """Call ``watcher`` on the far side of clipping, as seen from `gate_steps`.

    Under automatic optimization that is after it. A module that clips by hand does so before its
    step, so there it is before.
    """
    plugin = trainer.precision_plugin
    if trainer.lightning_module.automatic_optimization:
        return replaced(plugin, "_clip_gradients", partial(_after, plugin._clip_gradients, watcher))
    return replaced(plugin, "clip_gradients", partial(_before, plugin.clip_gradients, watcher))


def _after(
    clip: Any, watcher: Any, model: Any, optimizer: Optimizer, *args: Any, **kw: Any
) -> None:
    clip(model, optimizer, *args, **kw)
    watcher(optimizer)


def _before(clip: Any, watcher: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    watcher(getattr(optimizer, "optimizer", optimizer))  # out of its LightningOptimizer
    clip(optimizer, *args, **kwargs)


def gate_checkpoints(trainer: Trainer, admits: Callable[[], bool]) -> AbstractContextManager[Any]:
    """Ask before a ``ModelCheckpoint`` saves, and so before it deletes an earlier file."""
    stack = ExitStack()
    for saver in trainer.checkpoint_callbacks:
        for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
            if save := getattr(saver, name, None):
                stack.enter_context(replaced(saver, name, partial(_save_if_admitted, save, admits)))
    return stack


def _save_if_admitted(save: Callable[..., None], admits: Callable[[], bool], *args: Any) -> None:
    if admits():
        save(*args)


def mark_skipped(trainer: Trainer, skipped: bool = True) -> None:
    """Tell the other callbacks whether the running step is left out."""
    vars(trainer)[_SKIPPED] = current_step(trainer) if skipped else None


def was_skipped(trainer: Trainer) -> bool:
    """Say whether the step that is ending has changed nothing."""
    return vars(trainer).get(_SKIPPED) == current_step(trainer)
