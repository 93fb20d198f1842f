"""Connectionist temporal classification: a loss over whole sequences, with no alignment."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_ext._utils.devices import send
from lightning_ext._utils.errors import InputError, check_count
from lightning_ext._utils.masks import IGNORED, length_mask
from lightning_ext.losses._base import MaskedLossBase, in_full
from lightning_ext.losses._checks import check_labels, first_outside, keep_indices, on_host, widen
from lightning_ext.losses._reduction import Reduction, Scores

Frames = Tensor | tuple[Tensor, Tensor]


class MaskedCTCLoss(MaskedLossBase):
    """Connectionist temporal classification (CTC) on logits, batch first.

    ``input`` is ``(logits, lengths)``, of shapes ``[batch, time, classes]`` and ``[batch]``, or
    only logits if there is no padding. ``target`` is ``[batch, labels]``, padded with -100 or
    masked. A sequence without a label is ignored. Metrics get the greedy decoding, padded with
    -100.

    ```text
    p = softmax(logits)
    P(a) = product(p[t, a[t]] for each frame t)
    loss = -log(sum(P(a) for each alignment a that collapses to the target))
    ```

    Args:
        blank: The index of the blank class.
        zero_infinity: Give a loss of zero to a sequence that has too few frames for its labels.
        reduction: ``"mean"`` divides the sum by the number of labels. ``"sample_mean"`` is torch's
            mean: that of each sequence's loss per label. Or ``"sum"``, or ``"none"`` for each
            sequence's loss.

    Example:
        >>> logits, lengths = torch.zeros(1, 3, 2), torch.tensor([1])
        >>> MaskedCTCLoss()((logits, lengths), torch.tensor([[1, -100]]))
        tensor(0.6931)
    """

    def __init__(
        self, blank: int = 0, *, zero_infinity: bool = False, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank = check_count("blank", blank, minimum=0)
        self.zero_infinity = zero_infinity

    def counted(self, input: Frames, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return _labels_of(target, mask).any(1)

    def check(self, target: Tensor, mask: Tensor | None = None) -> None:
        keep = _labels_of(target, mask)
        check_labels(target, keep, None)
        if on_host(target) and (target[keep] == self.blank).any():
            raise InputError(
                f"target holds {self.blank}, which is the blank. If it marks padding, pass a mask "
                "or pad with -100."
            )

    def to_predictions(self, input: Frames) -> Tensor:
        logits, lengths = _frames(input)
        best = logits.argmax(2)
        is_new = best != F.pad(best, (1, 0), value=self.blank)[:, :-1]
        return _to_front(best, is_new & (best != self.blank) & length_mask(lengths, best), IGNORED)

    def _blank(self, target: Tensor, mask: Tensor | None) -> Scores:
        sizes = _labels_of(target, mask).sum(1)
        return Scores(self._zeros(sizes.shape, target), sizes > 0, sizes)

    def _check_against(self, input: Frames, target: Tensor, mask: Tensor | None) -> None:
        self.check(target, mask)
        check_labels(target, _labels_of(target, mask), _frames(input)[0].shape[2])

    def _scores(self, input: Frames, target: Tensor, mask: Tensor | None) -> Scores:
        logits, lengths = _frames(input)
        keep = _labels_of(target, mask)
        if len(target) != len(logits):
            raise InputError(f"target has {len(target)} rows, but the logits have {len(logits)}.")
        self._check_against(input, target, mask)
        sizes = keep.sum(1)
        rows = sizes > 0
        if not len(rows):  # torch refuses an empty batch
            return Scores(widen(logits).sum((1, 2)), rows, sizes)
        real = length_mask(lengths, logits) & rows.unsqueeze(1)
        values = F.ctc_loss(
            widen(logits).where(real.unsqueeze(2), 0).log_softmax(2).transpose(0, 1),
            _to_front(target.long(), keep, self.blank),
            send(lengths, sizes.device).where(rows, 1),
            sizes,
            self.blank,
            reduction="none",
            zero_infinity=self.zero_infinity,
        )
        return Scores(values.where(rows, 0), rows, sizes)


def _frames(input: Frames) -> tuple[Tensor, Tensor]:
    logits, given = (input, None) if isinstance(input, Tensor) else input
    if logits.ndim != 3:
        raise InputError(
            f"The logits have shape {tuple(logits.shape)}, but must be [batch, time, classes]."
        )
    batch, time, _ = logits.shape
    lengths = torch.full((batch,), time) if given is None else torch.as_tensor(given)
    if lengths.shape != (batch,) or first_outside(lengths, None, 0, time) is not None:
        raise InputError(
            f"lengths must hold a number from 0 to {time} for each of the {batch} rows of logits. "
            "If the network shortens its input, give the lengths of its output."
        )
    return logits, lengths.long()


def _labels_of(target: Tensor, mask: Tensor | None) -> Tensor:
    if target.ndim != 2 or target.is_floating_point():
        raise InputError(
            f"target has shape {tuple(target.shape)} and dtype {target.dtype}, but must hold class "
            "indices, [batch, labels]."
        )
    return in_full(keep_indices(target, mask, IGNORED), target.shape, target.device)


def _to_front(values: Tensor, keep: Tensor, fill: int) -> Tensor:
    """Move each row's kept values to its start, in order, and pad it with ``fill``."""
    order = keep.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return values.where(keep, fill).gather(1, order)
