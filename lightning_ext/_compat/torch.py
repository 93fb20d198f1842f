"""torch's private names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ext._utils.errors import uses_private_names

_private = uses_private_names("torch", "2.6 to 2.13")

_tracing = False


@_private
def inside_transform() -> bool:
    """Say whether ``vmap``, ``grad`` or another ``torch.func`` transform is running."""
    return torch._C._are_functorch_transforms_active()


@_private
def inside_backward() -> bool:
    """Say whether a backward pass is running on this thread."""
    return torch._C._current_graph_task_id() != -1


@_private
def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply tensors of one device in place, with few kernel launches."""
    torch._foreach_mul_(tensors, factor)


def leave_unscaling_to_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Have a ``GradScaler`` unscale a fused optimizer's gradients, as it does any other's."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


@_private
def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if any."""
    return tensor._base


@_private
def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


@_private
def current_mode() -> object:
    """Return the innermost active ``TorchFunctionMode``."""
    return torch.overrides._get_current_function_mode()


@_private
def push_mode(mode: TorchFunctionMode) -> None:
    """Make a mode the innermost one."""
    torch.overrides._push_mode(mode)


@_private
def pop_mode() -> None:
    """Leave the innermost mode."""
    torch.overrides._pop_mode()


@_private
def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dictionaries that hold a module's own children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


@_private
def set_registries(module: nn.Module, *dictionaries: dict[str, Any]) -> None:
    """Replace what `registries` returns."""
    module._modules, module._parameters, module._buffers = dictionaries


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that ``torch.compile`` has wrapped, or else the module itself."""
    inner: nn.Module = registries(module)[0].get("_orig_mod", module)
    return inner


def is_compiled_function(function: object) -> bool:
    """Say whether ``torch.compile`` has made this function."""
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled(model: nn.Module) -> bool:
    """Say whether ``torch.compile`` wraps the model or a module in it."""
    return any(
        is_compiled_function(vars(module).get(method)) or uncompiled(module) is not module
        for module in model.modules()
        for method in ("training_step", "forward", "_compiled_call_impl")
    )


def leaves_of(nested: object) -> list[Any]:
    """Return what nested tuples, lists and dictionaries hold."""
    return list(_pytree("tree_leaves")(nested))


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Apply a function to each tensor among the leaves, and keep the containers' types."""
    return _pytree("tree_map_only")(Tensor, function, nested)


@_private
def _pytree(name: str) -> Any:
    return getattr(import_module("torch.utils._pytree"), name)


@_private
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors of one device and dtype, with few kernel launches."""
    torch._foreach_copy_(list(targets), list(sources))


@_private
def norms_of(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Return the 2-norms of tensors of one device and dtype, computed in ``dtype``."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


@_private
def refusing_collectives() -> AbstractContextManager[Any]:
    """Make every call that would wait for another rank raise instead."""
    base: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Refusing(base):  # type: ignore[misc]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if "c10d" in func.namespace:
                raise RuntimeError("the step needs the other ranks")
            return func(*args, **kwargs or {})

    return Refusing()


@contextmanager
def tracing_for_onnx() -> Iterator[None]:
    """Make `in_onnx_export` true inside ``torch.export``, where torch's own flag is not set."""
    global _tracing
    before, _tracing = _tracing, True
    try:
        yield
    finally:
        _tracing = before


def in_onnx_export() -> bool:
    """Say whether the running call is to become an ONNX graph."""
    return (_tracing and torch.compiler.is_compiling()) or torch.onnx.is_in_onnx_export()
