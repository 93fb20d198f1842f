"""Watch one real training step, operation by operation, without changing what it computes."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_ext._core import current_mode, inside_transform, is_rehearsing, pop_mode, push_mode
from lightning_ext._diagnosis._tracing._lineage import LineageTracker
from lightning_ext._diagnosis._tracing._sites import frames

logger = logging.getLogger(__name__)

# In evaluation mode these take a fused path that rounds differently, unless a mode is active.
_HAS_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_TENSOR_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Trace(TorchFunctionMode):
    """Shows each torch function and module call to a ``LineageTracker``.

    The module hooks are torch's global ones. So nothing is attached to the model, which can still
    be copied, and layers outside it are seen too.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        modules: Mapping[str, nn.Module],
        batch: Any = None,
    ) -> None:
        super().__init__()
        self.tracker = LineageTracker(model, parameters, batch)
        self.failed = False
        self._names = {id(module): name for name, module in modules.items()}
        self._thread = threading.get_ident()
        self._in_rehearsal = is_rehearsing()  # a rehearsal may begin while a real step is traced
        self._busy = False
        self._stepped_aside_for: nn.Module | None = None
        self._undo = ExitStack()

    def start(self) -> None:
        self._undo.enter_context(register_module_forward_pre_hook(self._enter_module))
        self._undo.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        self._undo.enter_context(self)

    def stop_forward(self) -> None:
        """Stop watching operations. Backward through those seen so far is still watched."""
        if self._stepped_aside_for is not None:  # interrupted inside such a module
            self._step_back_in()
        self._undo.close()

    def stop(self) -> None:
        self.stop_forward()
        self.tracker.release()

    def note_loss(self, loss: Tensor) -> None:
        self._record(self.tracker.note_loss, loss)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is F.l1_loss:
            kwargs = _with_weight(kwargs)
        name = None if self._is_deaf() or inside_transform() else _name_of(func)
        if name is None:
            return func(*args, **kwargs)
        if name == "set_grad_enabled":
            if torch.is_grad_enabled() and not any(args):
                self._record(self.tracker.note_no_grad)
            return func(*args, **kwargs)
        if name == "backward" and isinstance(args[0], Tensor):
            self.note_loss(args[0])
        inputs = self._record(self.tracker.before, name, args, kwargs)
        self._busy = True  # backward may run modules again, for activation checkpointing
        try:
            result = func(*args, **kwargs)
        finally:
            self._busy = False
        self._record(self.tracker.after, name, inputs, args[0] if name == "setitem" else result)
        return result

    def _record(self, method: Callable[..., Any], *args: Any) -> Any:
        """Run the tracker, whose failure costs the line of a finding but never the training."""
        if self.failed:
            return None
        busy, self._busy = self._busy, True
        try:
            return method(*args)
        except Exception:
            logger.debug("Could not trace this step.", exc_info=True)
            self.failed = True
            return None
        finally:
            self._busy = busy

    def _step_back_in(self) -> None:
        self._stepped_aside_for = None
        push_mode(self)

    def _is_deaf(self) -> bool:
        return self._busy or (is_rehearsing() and not self._in_rehearsal)

    def _ignores_modules(self) -> bool:
        return (
            torch.compiler.is_compiling()
            or self._is_deaf()
            or threading.get_ident() != self._thread
        )

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if self._ignores_modules() or self._stepped_aside_for is not None:
            return
        running = self.tracker.modules
        running.append(self._names.get(id(module), running[-1]))
        if isinstance(module, _HAS_FAST_PATH) and not module.training:
            learns = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
            if not learns and current_mode() is self:
                self._stepped_aside_for = module
                pop_mode()

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._ignores_modules():
            return
        if module is self._stepped_aside_for:  # record the whole module as one operation
            name = type(module).__name__
            inputs = self._record(self.tracker.before, name, (args, *module.parameters()), {})
            self._record(self.tracker.after, name, inputs, output)
            self._step_back_in()
        if self._stepped_aside_for is None and len(self.tracker.modules) > 1:
            self.tracker.modules.pop()


def _name_of(func: Any) -> str | None:
    """Name a torch function as its user would, or return ``None`` if it computes nothing."""
    name: str = getattr(func, "__name__", "call")
    if name == "__get__":
        attribute = getattr(func.__self__, "__name__", None)
        return attribute if attribute in _TENSOR_ATTRIBUTES else None
    if name in ("__float__", "__int__"):
        return f"{name.strip('_')}()"
    return name.strip("_") if name.endswith("__") else name.lstrip("_")


def _with_weight(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Put back the ``weight`` that ``F.l1_loss`` forgets to hand to a mode."""
    for frame in frames():
        if frame.f_code is F.l1_loss.__code__:
            return {**kwargs, "weight": frame.f_locals["weight"]}
    return kwargs
