"""Copies of what a model's innermost modules return, taken with no change to the model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

from lightning_ext.stats import Pool
from lightning_ext.summary import can_record


class ActivationTap:
    """Pools the outputs of one step's batches, by module name.

    The hook is torch's global one. A hook on a module would be copied and pickled with the model,
    and would turn off the fused path of a frozen ``TransformerEncoderLayer``, changing its result.

    Args:
        model: Its submodules are named as ``named_modules`` names them.
        wanted: Says, given a name and whether that module called no other, whether to keep it.
    """

    def __init__(self, model: nn.Module, wanted: Callable[[str, bool], bool]) -> None:
        self.pool = Pool()
        self._wanted = wanted
        # A parametrization computes a weight: it is no layer, and its owner is still innermost.
        lists = (m for m in model.modules() if isinstance(m, ParametrizationList))
        weights = {module for listed in lists for module in listed.modules()}
        self._names = {m: name for name, m in model.named_modules() if name and m not in weights}
        self._called: set[nn.Module] = set()
        self._mask: Tensor | None = None
        self._handle: RemovableHandle | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A handle would bring along every global hook."""
        return vars(self) | {"_handle": None}

    def open(self, padding_mask: Tensor | None) -> None:
        """Start on a batch, whose real positions are where ``padding_mask`` is true."""
        self.close()
        self._mask = padding_mask
        self._handle = nn.modules.module.register_module_forward_hook(self._record)

    def close(self) -> None:
        """Remove the hook, if it is there."""
        if self._handle is not None:
            self._handle.remove()
        self._handle = self._mask = None

    def _record(self, module: nn.Module, inputs: object, output: object) -> None:
        if not can_record() or module not in self._names:
            return
        self._called.add(module)
        innermost = not any(m in self._called for m in module.modules() if m is not module)
        tensor = _first_tensor(output)
        if tensor is None or not self._wanted(self._names[module], innermost):
            return
        mask = self._mask
        if tensor.is_nested:  # a transformer's own way of leaving padding out
            tensor, mask = torch.cat(tensor.detach().unbind()), None
        padded = mask is not None and tensor.ndim >= 3 and tensor.shape[:2] == mask.shape
        self.pool.add(self._names[module], tensor, mask if padded else None)


def _first_tensor(output: object) -> Tensor | None:
    """Return a module's main result: an RNN's outputs, or a packed sequence's data."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return next((t for t in map(_first_tensor, output) if t is not None), None)
    return output if isinstance(output, Tensor) else None
