"""Stand between a backward pass and its update, and between a checkpoint callback and its file."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_ext._lightning._hooks import replaced
from lightning_ext._lightning._private import current_step, private

_SKIPPED = "_lightning_ext_skipped_step"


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
                stack.enter_context(replaced(saver, name, partial(_save, save, admits)))
    return stack


def _save(save: Callable[..., None], admits: Callable[[], bool], *args: Any) -> None:
    if admits():
        save(*args)


def mark_skipped(trainer: Trainer, skipped: bool = True) -> None:
    """Tell the other callbacks whether the running step is left out."""
    vars(trainer)[_SKIPPED] = current_step(trainer) if skipped else None


def was_skipped(trainer: Trainer) -> bool:
    """Say whether the step that is ending has changed nothing."""
    return vars(trainer).get(_SKIPPED) == current_step(trainer)
