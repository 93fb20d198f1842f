"""Lengths and padding: checks, clearing, and the positions to attend to."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._core import InputError, host_copies, length_mask

Lengths = Tensor | Sequence[int] | NDArray[Any]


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
    if lengths.numel() and (known := host_copies(lengths)):
        shortest, longest = map(int, known[0].aminmax())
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
