"""What a mask means everywhere: ``True`` keeps an element, along the leading dimensions."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from lightning_ext._utils.devices import host_copies, send
from lightning_ext._utils.errors import InputError

IGNORED = -100
"""The label that is ignored: torch's default ``ignore_index``."""


class KnowsPadding(ABC):
    """A model that can tell callbacks which positions of a batch are padding."""

    @abstractmethod
    def padding_mask(self, batch: Any) -> Tensor | None:
        """Return ``[batch, time]``, true at real positions, or ``None`` if nothing is padded.

        It applies to each activation of three or more dimensions that starts with that shape.
        """


def check_mask_values(mask: Tensor, name: str = "mask") -> None:
    """Refuse a mask that holds anything but 0 and 1, if its values can be read."""
    if mask.dtype == torch.bool or not (known := host_copies(mask)):
        return
    (mask,) = known
    stray = mask[(mask != 0) & (mask != 1)]
    if stray.numel():
        raise InputError(
            f"{name} holds {stray[0].item()}, but a mask holds only 0 and 1, or True for the "
            "elements to keep. To weight elements, pass weights beside the mask."
        )


def align(leading: Tensor, shape: torch.Size, *, name: str, to: str) -> Tensor:
    """Give ``leading`` trailing dimensions of size 1, so that it broadcasts against ``shape``.

    Args:
        leading: A tensor whose shape must be a prefix of ``shape``.
        shape: The shape to align with.
        name: What the user calls ``leading``.
        to: What the user calls the tensor of that shape.
    """
    if leading.shape != shape[: leading.ndim]:
        *others, last = [str(tuple(shape[: n + 1])) for n in range(len(shape))] or ["()"]
        allowed = f"{', '.join(others)} or {last}" if others else last
        raise InputError(
            f"{name} has shape {tuple(leading.shape)}, but {to} has shape {tuple(shape)}. "
            f"It lines up with the leading dimensions, so pass {allowed}."
        )
    return leading.reshape(leading.shape + (1,) * (len(shape) - leading.ndim))


def align_mask(mask: Tensor, shape: torch.Size, *, to: str) -> Tensor:
    """Check a user's mask, and return it as booleans that broadcast against ``shape``."""
    check_mask_values(mask)
    return align(mask.bool(), shape, name="mask", to=to)


def length_mask(lengths: Tensor, padded: Tensor) -> Tensor:
    """Return ``[batch, time]`` on ``padded``'s device, true at each sequence's real positions.

    Example:
        >>> length_mask(torch.tensor([2, 0]), torch.zeros(2, 3))
        tensor([[ True,  True, False],
                [False, False, False]])
    """
    positions = torch.arange(padded.shape[1], device=padded.device)
    return positions < send(lengths, padded.device).unsqueeze(1)
