"""What a module's accumulation window is told about counts."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_ext._compat.lightning import can_rescale_gradients
from lightning_ext._training.accumulation import Counter
from lightning_ext._utils.arguments import overrides
from lightning_ext.losses import LossTerms, MaskedLossBase
from lightning_ext.modules._batches import split
from lightning_ext.modules._objective import source_of

if TYPE_CHECKING:
    from lightning_ext.modules._module import MaskedLossModule


def counter_for(module: "MaskedLossModule", batch: Any, *, own_counts: bool) -> Counter | None:
    """Return what counts the batches after this one, unless that takes the model's outputs."""
    names, counter = module._loss_names, partial(_counts_in_order, module, own_counts)
    if own_counts:
        return counter
    if module.loss is None or split(batch, names) is None:
        return None
    if len(names) > 1 or not can_rescale_gradients(module.trainer):
        return counter  # there is no other way, and the window finds out if it was wrong
    own_terms = overrides(module._loss_named(names[0]), MaskedLossBase, "terms")
    return None if own_terms or module._may_read_batches_otherwise() else counter


def _counts_in_order(module: "MaskedLossModule", own: bool, batch: Any) -> list[Tensor | float]:
    try:
        counts = {} if batch is None else type(module).loss_counts(module, batch)
    except Exception:  # the batch's own step will say it, unless a transfer hook fixes the batch
        if own:
            raise
        counts = {}
    named = counts if isinstance(counts, Mapping) else {module._loss_names[0]: counts}
    return [named.get(name, 0) for name in module._loss_names]


def num_elements(loss: MaskedLossBase, terms: LossTerms) -> Tensor:
    """Return how many elements a loss's own terms are over: their count may be weights or rows."""
    source = source_of(terms)
    is_count = loss.reduction == "mean" and not terms.count.is_floating_point()
    if is_count or source is None or source[1] is None:
        return terms.count
    return loss.counted(*source).sum()
