"""The training loss of each step and each epoch, as a total over a count."""

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._lightning import current_step, logging_period
from lightning_ext.writers import writer_for


class TrainingLog:
    """Logs ``train/loss``, and adds up ``train/loss_epoch``.

    Attributes:
        epoch: ``[total, count]`` of the epoch so far, over all ranks.
    """

    def __init__(self) -> None:
        self.epoch: Tensor | None = None
        self._latest: int | None = None

    def add_window(self, window: Tensor, trainer: Trainer) -> None:
        """Take the ``[total, count]`` of a whole accumulation window."""
        step = current_step(trainer)
        if self._latest == step:
            return  # LBFGS evaluates a step several times
        self._latest = step
        self.epoch = window if self.epoch is None else self.epoch.to(window.device) + window

        # Not self.log: it is slower, and would write a stale loss for a step with nothing to count.
        loss = trainer.callback_metrics["train/loss"] = window[0] / window[1]
        if (period := logging_period(trainer)) and (step + 1) % period == 0 and window[1]:
            writer_for(trainer).scalar("train/loss", loss)

    def end_epoch(self) -> Tensor | None:
        """Return the epoch's loss, unless nothing counted, and start again."""
        sums, self.epoch, self._latest = self.epoch, None, None
        return sums[0] / sums[1] if sums is not None and sums[1] else None
