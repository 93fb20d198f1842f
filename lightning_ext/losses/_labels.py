"""Targets of cross-entropy: which form they have, which of them count, and which are wrong."""

import torch
from torch import Tensor

from lightning_ext._core import InputError, align_mask
from lightning_ext.losses._checks import first_outside, on_host


def holds_indices(target: Tensor, logits_shape: tuple[int, ...]) -> bool:
    """Tell class indices from one-hot or probability targets, and refuse anything else."""
    if logits_shape and target.shape == logits_shape:
        return False
    if not logits_shape or target.shape != logits_shape[:-1]:
        raise InputError(
            f"target has shape {tuple(target.shape)}, but input gives logits of shape "
            f"{tuple(logits_shape)}. Classes are the last dimension, so pass class indices of "
            f"shape {tuple(logits_shape[:-1])} or probabilities of shape {tuple(logits_shape)}."
        )
    if target.is_floating_point():
        raise InputError(
            f"target has dtype {target.dtype}, but class indices must be integers. Pass "
            f"target.long(), or probabilities of shape {tuple(logits_shape)}."
        )
    return True


def keep_indices(target: Tensor, mask: Tensor | None, ignore_index: int) -> Tensor | None:
    """Return the positions that are neither masked nor ignored."""
    keep = target.long() != ignore_index
    if mask is not None:
        return keep & align_mask(mask, target.shape, to="target")
    return None if on_host(keep) and keep.all() else keep


def keep_distributions(target: Tensor, mask: Tensor | None, ignore_index: int) -> Tensor:
    """Return the positions that are not masked, missing, or one-hot at the ignored class."""
    if mask is None:
        keep = ~target.isnan().any(-1)
    else:
        keep = align_mask(mask, target.shape[:-1], to="target without its classes")
    if 0 <= ignore_index < target.shape[-1]:
        keep = keep & (target[..., ignore_index] != 1)
    return keep


def check_labels(target: Tensor, keep: Tensor | None, classes: int | None) -> None:
    """Refuse a counted class index that is out of range. ``classes`` is ``None`` if unknown."""
    last = torch.iinfo(torch.int64).max if classes is None else classes - 1
    if (stray := first_outside(target.long(), keep, 0, last)) is not None:
        allowed = "at least 0" if classes is None else f"from 0 to {last}, for {classes} classes"
        raise InputError(
            f"target holds the label {stray}, but labels must be {allowed}. "
            f"If it marks padding, pass a mask or ignore_index={stray}."
        )
