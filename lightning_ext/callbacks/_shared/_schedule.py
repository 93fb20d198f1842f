"""When a callback acts: every so many steps, every so many epochs, or both."""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext._core import check_count
from lightning_ext._lightning import current_step, ends_epoch, fires, is_trial


def is_new_run(trainer: Trainer) -> bool:
    """Say, as training starts, whether it neither resumes nor continues an earlier fit."""
    return trainer.global_step == 0 and current_step(trainer) == 0


@dataclass(frozen=True)
class Schedule:
    """The steps that end a period of steps, and the last steps of epochs that end a period."""

    every_n_steps: int | None = None
    every_n_epochs: int | None = None

    def __post_init__(self) -> None:
        for name, period in vars(self).items():
            if period is not None:
                object.__setattr__(self, name, check_count(name, period))

    def due(self, trainer: Trainer) -> bool:
        """Say whether the running batch belongs to such a step. All ranks get the same answer."""
        if fires(current_step(trainer), self.every_n_steps):
            return True
        if fires(trainer.current_epoch, self.every_n_epochs) and ends_epoch(trainer):
            return True
        return is_trial(trainer)  # a trial run should try this code too

    def warn_if_never_due(self, owner: str, trainer: Trainer) -> None:
        """Warn, as training ends with nothing logged, if it was shorter than the first period."""
        steps, epochs = current_step(trainer), trainer.current_epoch
        if steps >= (self.every_n_steps or math.inf) or epochs > (self.every_n_epochs or math.inf):
            return
        periods = " and ".join(f"{name}={n}" for name, n in vars(self).items() if n is not None)
        rank_zero_warn(
            f"{owner} logged nothing: with {periods}, it was not due in a run of {steps} steps. "
            f"Pass every_n_steps={max(steps // 10, 1)}, for example."
        )
