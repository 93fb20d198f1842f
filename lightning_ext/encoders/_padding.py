"""Lengths and padding: checks, clearing, and the copy of the lengths that stays on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._core import InputError, length_mask, readable, send

Lengths = Tensor | Sequence[int] | NDArray[Any]

_HOST_COPY = "_lightning_ext_host_copy"


def as_lengths(lengths: Lengths) -> Tensor:
    """Return lengths as a tensor. A list or an array serves too, as it does in torch."""
    if isinstance(lengths, Tensor):
        return lengths
    try:
        return torch.as_tensor(lengths, dtype=None if len(lengths) else torch.int64)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"lengths is a {type(lengths).__name__}, but must be a tensor or a list of integers."
        ) from None


def check_lengths(lengths: Tensor, padded: Tensor) -> None:
    """Refuse lengths that do not describe the ``[batch, time, ...]`` tensor ``padded``."""
    if lengths.shape != padded.shape[:1]:
        raise InputError(
            f"lengths has shape {tuple(lengths.shape)}, but inputs has shape "
            f"{tuple(padded.shape)}. Pass one length for each row, of shape ({len(padded)},)."
        )
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise InputError(f"lengths has dtype {lengths.dtype}, but must hold integers.")
    if readable(lengths) and lengths.numel():
        shortest, longest = map(int, lengths.aminmax())
        if shortest < 0 or longest > padded.shape[1]:
            raise InputError(
                f"lengths holds {shortest if shortest < 0 else longest}, but inputs is padded to "
                f"a width of {padded.shape[1]}, so lengths must be from 0 to {padded.shape[1]}."
            )


def clear_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Return ``[batch, time, width]`` with zeros at the padding, whatever was there."""
    return x.where(length_mask(lengths, x).unsqueeze(2), 0)


def attended(lengths: Tensor, padded: Tensor) -> Tensor:
    """Return the positions to attend to. An empty row gets its first, or softmax would be NaN."""
    return length_mask(lengths.clamp(min=1), padded)


def move_lengths(lengths: Tensor, device: torch.device) -> Tensor:
    """Move lengths to a device, such that `host_lengths` need not wait for them to come back.

    The host's copy rides on the moved tensor, because DDP moves every tensor in a batch.
    """
    moved = send(lengths, device)
    if moved is not lengths:
        setattr(moved, _HOST_COPY, lengths)
    return moved


def host_lengths(lengths: Tensor) -> Tensor:
    """Return the lengths on the CPU."""
    on_host: Tensor = getattr(lengths, _HOST_COPY, lengths)
    return on_host if on_host.is_cpu else on_host.cpu()
