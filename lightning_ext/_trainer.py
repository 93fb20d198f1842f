"""The only file that reads Lightning's private names."""

from lightning.pytorch import Trainer


def current_step(trainer: Trainer) -> int:
    """Return the loggers' x-axis: the number of accumulation windows finished so far."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def closes_window(trainer: Trainer) -> bool:
    """Say whether the optimizer steps after the training batch that is now running."""
    return not trainer.fit_loop._should_accumulate()
