"""torch's private names.

The package takes a wide range of torch's releases. So a name that is missing is an error only for
the feature that needs it.
"""

import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ext._utils.errors import untested_version


def _probed(path: str) -> Any:
    """Return what is at a dotted path, or else a function that explains its absence."""

    def missing(*args: Any, **kwargs: Any) -> None:
        raise untested_version("torch", path, "2.6 to 2.13")

    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return missing


_transforms_are_active = _probed("torch._C._are_functorch_transforms_active")
_graph_task_id = _probed("torch._C._current_graph_task_id")
_multiply = _probed("torch._foreach_mul_")
_copy = _probed("torch._foreach_copy_")
_norm = _probed("torch._foreach_norm")
_get_mode = _probed("torch.overrides._get_current_function_mode")
_push_mode = _probed("torch.overrides._push_mode")
_pop_mode = _probed("torch.overrides._pop_mode")
_tree_leaves = _probed("torch.utils._pytree.tree_leaves")
_tree_map_only = _probed("torch.utils._pytree.tree_map_only")
_default_store = _probed("torch.distributed.distributed_c10d._get_default_store")
_DispatchMode = _probed("torch.utils._python_dispatch.TorchDispatchMode")

_tracing = False


def inside_transform() -> bool:
    """Say whether ``vmap``, ``grad`` or another ``torch.func`` transform is running."""
    return bool(_transforms_are_active())


def inside_backward() -> bool:
    """Say whether a backward pass is running on this thread."""
    return bool(_graph_task_id() != -1)


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply tensors of one device in place, with few kernel launches."""
    _multiply(tensors, factor)


def leave_unscaling_to_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Have a ``GradScaler`` unscale a fused optimizer's gradients, as it does any other's."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if any."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def current_mode() -> object:
    """Return the innermost active ``TorchFunctionMode``."""
    return _get_mode()


def push_mode(mode: TorchFunctionMode) -> None:
    """Make a mode the innermost one."""
    _push_mode(mode)


def pop_mode() -> None:
    """Leave the innermost mode."""
    _pop_mode()


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dictionaries that hold a module's own children, parameters and buffers."""
    found = module._modules, module._parameters, module._buffers
    is_scripted = isinstance(module, torch.jit.ScriptModule)  # whose own are only like dictionaries
    return tuple(dict(registry.items()) for registry in found) if is_scripted else found


def script_attributes(value: object) -> list[str]:
    """Name the attributes that TorchScript keeps outside a module's ``__dict__``."""
    concrete = vars(value).get("_concrete_type") if isinstance(value, nn.Module) else None
    return [] if concrete is None else list(concrete.get_attributes())


def forget_workers(loader: object) -> None:
    """Have a ``DataLoader`` with persistent workers start new ones, as on its first use."""
    if getattr(loader, "_iterator", None) is not None:
        vars(loader)["_iterator"] = None


def ignore_signals_of_others(owner: int) -> None:
    """Have a loader's worker end on SIGTERM, as torch's do, but only if that process sent it."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != owner:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    threading.Thread(target=wait, daemon=True).start()


def set_registries(module: nn.Module, *dictionaries: dict[str, Any]) -> None:
    """Replace what `registries` returns."""
    module._modules, module._parameters, module._buffers = dictionaries


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes other than its `registries`."""
    own = ("_modules", "_parameters", "_buffers")
    return {name: value for name, value in vars(module).items() if name not in own}


class KeepsDtype(nn.Module):
    """A module whose buffers follow a model to its device, but not to its precision."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)  # type: ignore[no-untyped-call]


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a summary of many values, for which ``SummaryWriter`` has no public call."""
    writer._get_file_writer().add_summary(summary, step)


def divert_events(writer: Any, open_file: Callable[[str], object]) -> None:
    """Have a ``SummaryWriter`` write each event file through ``open_file(path)``."""

    def diverted() -> Any:  # it makes a new file whenever it is used after it was closed
        files = type(writer)._get_file_writer(writer)
        events = files.event_writer
        with suppress(AttributeError):  # those of tensorboardX and TensorFlow are made otherwise
            if not vars(events).get("is_diverted"):
                events._async_writer._writer._writer = open_file(events._file_name)
                events.is_diverted = True
        return files

    writer._get_file_writer = diverted


def load_shards(tensors: dict[str, Any], folder: object, index: object) -> None:
    """Fill tensors from a distributed checkpoint whose index has been read, in this process."""
    reader = _probed("torch.distributed.checkpoint.FileSystemReader")(folder)
    reader.read_metadata = lambda *_, **__: index
    load = _probed("torch.distributed.checkpoint.state_dict_loader._load_state_dict")
    try:
        load(tensors, reader, no_dist=True)
    except _probed("torch.distributed.checkpoint.CheckpointException") as error:  # no Exception
        raise error.failures[0][0] from None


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
    return list(_tree_leaves(nested))


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Apply a function to each tensor among the leaves, and keep the containers' types."""
    return _tree_map_only(Tensor, function, nested)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors of one device and dtype, with few kernel launches."""
    _copy(list(targets), list(sources))


def norms_of(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Return the 2-norms of tensors of one device and dtype, computed in ``dtype``."""
    norms: Sequence[Tensor] = _norm(tensors, 2, dtype=dtype)
    return norms


def in_process_group() -> bool:
    """Say whether ``torch.distributed`` has connected this process to others."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def default_store() -> Any:
    """Return the key-value store that all ranks share, or ``None`` outside a process group."""
    return _default_store() if in_process_group() else None


def refusing_collectives() -> AbstractContextManager[Any]:
    """Make every call that would wait for another rank raise instead."""

    class Refusing(_DispatchMode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if "c10d" in func.namespace:
                raise RuntimeError("the step needs the other ranks")
            return func(*args, **kwargs or {})

    return Refusing()


def before_writes(notify: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Call ``notify`` with each tensor that an operation is about to change in place."""

    class Notifying(_DispatchMode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            for at, formal in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
                if formal.alias_info is not None and formal.alias_info.is_write:
                    given = args[at] if at < len(args) else (kwargs or {}).get(formal.name)
                    map_tensors(notify, given)
            return func(*args, **kwargs or {})

    return Notifying()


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
