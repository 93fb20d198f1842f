"""When a callback acts, and on which names: periods, ``include`` and ``exclude``."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext._compat.lightning import batch_index, current_step, ends_epoch, fires, is_trial
from lightning_ext._utils.errors import InputError, check_count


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
        if fires(trainer.current_epoch, self.every_n_epochs) and self._ends_epoch(trainer):
            return True
        return is_trial(trainer)  # a trial run should try this code too

    def _ends_epoch(self, trainer: Trainer) -> bool:
        return ends_epoch(trainer)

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


class SparseSchedule(Schedule):
    """Of short epochs, it takes the fit's last, and those that pass a multiple of ten steps."""

    def _ends_epoch(self, trainer: Trainer) -> bool:
        if not ends_epoch(trainer):
            return False
        steps = batch_index(trainer) // trainer.accumulate_grad_batches + 1
        is_last = trainer.current_epoch + 1 == trainer.max_epochs
        return is_last or (current_step(trainer) + 1) % 10 < steps


def check_patterns(argument: str, patterns: Sequence[str] | None) -> list[str]:
    """Return the patterns as a list. A lone string is one pattern, not one for each letter."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} holds {pattern!r}, but must hold only strings.")
    return listed


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Say whether any pattern matches the whole name. A name always matches itself."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class NameFilter:
    """Lets through the names that ``include`` matches (all, if it is empty) and ``exclude`` not.

    Example:
        >>> wanted = NameFilter(include=["encoder.*"], exclude=["*.bias"])
        >>> [wanted(name) for name in ["encoder.weight", "encoder.bias", "head.weight"]]
        [True, False, False]
    """

    def __init__(self, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self.include = check_patterns("include", include)
        self.exclude = check_patterns("exclude", exclude)

    def __call__(self, *names: str) -> bool:
        """Say whether a thing, which may go by several names, passes."""
        included = not self.include or any(matches(name, self.include) for name in names)
        return included and not (self.exclude and any(matches(n, self.exclude) for n in names))

    def warn_unmatched(self, owner: str, names: Sequence[str]) -> None:
        """Warn about the ``include`` patterns that match none of ``names``."""
        unmatched = [p for p in self.include if not any(matches(name, [p]) for name in names)]
        if unmatched:
            rank_zero_warn(
                f"{owner}: include has {', '.join(map(repr, unmatched))}, which matches nothing. "
                f"A pattern must match a whole name, such as {list(names[:3])}; * matches any text."
            )
