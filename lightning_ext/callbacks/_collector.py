"""The callback that decides when a collection of ``summary`` calls is logged."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from lightning_ext._compat.lightning import closes_window, current_step
from lightning_ext._utils.devices import read_numbers
from lightning_ext.callbacks._moving_average import AveragingCallback
from lightning_ext.callbacks._selection import Schedule
from lightning_ext.stats import Gather, Histogram, describe, measure, statistics_of
from lightning_ext.summary import DEFAULT_COLLECTION, Recorder, Recording
from lightning_ext.writers import writer_for


class SummaryCollector(AveragingCallback):
    """Logs the values that a model records with ``summary.scalar`` and the other summary calls.

    On a step that it logs, calls with one name are pooled over the step's batches and all ranks.
    Images and texts are rank 0's. On other steps, only ``summary.moving_average`` records.

    Args:
        every_n_steps: Log every this many steps.
        every_n_epochs: Log on the last step of every this many epochs. If neither is set, it is 1.
        collection: The ``collection`` of the calls to log.
        decay: The decay of the exponential moving averages, per step. The default is 0.95.
        window: Use simple moving averages over this many steps instead.

    Example:
        >>> cheap = SummaryCollector(every_n_steps=10)
        >>> costly = SummaryCollector(every_n_epochs=1, collection="heavy")
        >>> trainer = Trainer(callbacks=[cheap, costly])
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        *,
        collection: str = DEFAULT_COLLECTION,
        decay: float | None = None,
        window: int | None = None,
    ) -> None:
        if every_n_steps is None and every_n_epochs is None:
            every_n_epochs = 1
        self._schedule = Schedule(every_n_steps, every_n_epochs)
        super().__init__(decay, window, collection=collection, **vars(self._schedule))
        self._recorder = Recorder(collection, self._averages)
        self._was_due = self._wrote = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._was_due = self._wrote = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._recorder.step = current_step(trainer)
        if self._recorder.recording is None and self._schedule.due(trainer):
            self._recorder.recording = Recording()
        self._recorder.listen()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._recorder.stop()
        if not closes_window(trainer):
            return
        recording, self._recorder.recording = self._recorder.recording, None
        if recording is None:
            self._refresh_if_watched(trainer)
        else:
            self._write(trainer, recording)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()  # a module can end the epoch with no `on_train_batch_end`
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owner = f"SummaryCollector(collection={self._recorder.collection!r})"
        if not self._was_due:
            self._schedule.warn_if_never_due(owner, trainer)
        elif not self._wrote:
            rank_zero_warn(
                f"{owner} logged nothing: no summary call named that collection on a step that "
                "was due. Calls are recorded only in a training step, and not inside compiled code."
            )

    def _detach(self) -> None:
        self._recorder.stop()
        self._recorder.recording = None

    def _write(self, trainer: Trainer, recording: Recording) -> None:
        gather = self._gather(trainer)
        scalars, histograms = _pooled(recording, gather)
        scalars |= self._refresh(trainer)
        self._was_due = True
        self._wrote |= bool(scalars or histograms or recording.images or recording.texts)
        writer = writer_for(trainer)
        with writer.together():
            writer.scalars(scalars)
            writer.histograms(histograms)
            for name, pictures in recording.images.items():
                writer.image(name, _joined(pictures))
            for name, text in recording.texts:
                writer.text(name, text)


def _pooled(recording: Recording, gather: Gather) -> tuple[dict[str, float], dict[str, Histogram]]:
    """Join the ranks' recordings. A branch in the model may have given them different names."""
    calls = [(name, terms) for name, listed in recording.scalars.items() for terms in listed]
    numbers = read_numbers([number for _, terms in calls for number in terms])
    mine = list(zip((name for name, _ in calls), numbers[::2], numbers[1::2], strict=True))
    ranks = gather((mine, list(recording.histograms), list(recording.statistics)))
    entries, binnings, choices = ([x for rank in ranks for x in rank[i]] for i in range(3))

    sums: dict[str, tuple[float, float]] = {}
    for name, total, count in entries:
        total_so_far, count_so_far = sums.get(name, (0.0, 0.0))
        sums[name] = total_so_far + total, count_so_far + count
    scalars = {name: total / count for name, (total, count) in sums.items() if count}

    histograms: dict[str, Histogram] = {}
    for binning in dict.fromkeys(binnings):
        shown, plain = describe(recording.histograms[binning].samples, *binning, gather=gather)
        histograms |= shown
        for name, found in plain.items():
            scalars |= statistics_of(name, found)
    for wanted in dict.fromkeys(choices):
        for name, found in measure(recording.statistics[wanted].samples, 1, gather=gather).items():
            scalars |= statistics_of(name, found, wanted)
    return scalars, histograms


def _joined(pictures: list[Any]) -> Any:
    """Return tensors of one shape as a batch, and of anything else the last."""
    last = pictures[-1]
    if len(pictures) == 1 or not all(
        isinstance(p, Tensor) and isinstance(last, Tensor) and p.shape == last.shape
        for p in pictures
    ):
        return last
    return torch.cat([p[(None,) * (4 - p.ndim)] for p in pictures])
