"""Run a frozen encoder once for each row of a fit, and not once in each epoch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_ext._core import host_copies, send, version_of
from lightning_ext._lightning import attached_trainer
from lightning_ext.encoders import PretrainedEncoder
from lightning_ext.modules._classifier._inference import in_eval_mode

_MOST_BYTES = 2 * 2**30


class RowCache:
    """What a function of token ids gave for the rows so far, up to 2 GiB on their device."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all rows."""
        self._rows: dict[bytes, Tensor] = {}
        self._bytes = 0
        self._made_with: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCache, ()  # a copy of the model starts with none

    def serves(self, model: LightningModule) -> bool:
        """Say whether a model is being fitted, and its ``encoder`` is pretrained and frozen."""
        if not isinstance(model.encoder, PretrainedEncoder) or torch.compiler.is_compiling():
            return False
        if not model.encoder._is_frozen:
            self.clear()  # it may be frozen again, with other weights
            return False
        trainer = attached_trainer(model)
        return trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped

    def run(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        encoder: nn.Module,
        ids: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Return ``function(ids, lengths)``, which is ``[batch, width]`` or has a time dimension.

        ``encoder`` is all that it depends on besides, and runs in eval mode.
        """
        known = host_copies(ids, lengths)
        if known is None or not len(ids):
            with in_eval_mode(encoder):
                return function(ids, lengths)
        self._forget_unless_made_with(encoder, ids.device)
        sizes = known[1].tolist()
        name, on_host = function.__name__.encode(), known[0].long().numpy()
        keys = [name + row[:size].tobytes() for row, size in zip(on_host, sizes, strict=True)]
        rows = {key: self._rows[key] for key in keys if key in self._rows}
        if new := {key: index for index, key in enumerate(keys) if key not in rows}:
            chosen = torch.tensor(list(new.values()))
            with in_eval_mode(encoder), torch.no_grad():
                outputs = function(*(part[send(chosen, part.device)] for part in (ids, lengths)))
            for (key, index), output in zip(new.items(), outputs, strict=True):
                rows[key] = (output[: sizes[index]] if output.ndim > 1 else output).clone()
                if self._bytes < _MOST_BYTES:
                    self._rows[key] = rows[key]
                    self._bytes += rows[key].nbytes + len(key)
        return torch.stack([_padded(rows[key], ids.shape[1]) for key in keys])

    def _forget_unless_made_with(self, encoder: nn.Module, device: torch.device) -> None:
        weights = [(id(weight), version_of(weight)) for weight in encoder.parameters()]
        casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )
        state = weights, device, next(encoder.parameters()).dtype, casts
        if state != self._made_with:
            self._rows, self._bytes, self._made_with = {}, 0, state


def _padded(row: Tensor, time: int) -> Tensor:
    return F.pad(row, (0, 0, 0, time - len(row))) if row.ndim > 1 else row
