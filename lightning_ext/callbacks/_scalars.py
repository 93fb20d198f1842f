"""Keep or print every scalar of a run, whether it came from ``self.log`` or the writer."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from tqdm import tqdm

from lightning_ext._compat.lightning import (
    closes_window,
    current_step,
    fires,
    is_logging_step,
    logged_so_far,
    pending_logs,
    state_key_of,
)
from lightning_ext._compat.namespaces import Callback
from lightning_ext._migrations import check_version, stamp
from lightning_ext._utils.devices import read_numbers
from lightning_ext._utils.errors import check_count
from lightning_ext._utils.redaction import printable
from lightning_ext.callbacks._selection import NameFilter, Schedule, is_new_run
from lightning_ext.writers import writer_for


class ListeningCallback(Callback, ABC):
    """Calls ``_add_scalar`` with each scalar, on the steps at which the loggers get it.

    Lightning has no hook after the last ``self.log`` of a step or an epoch. So values are read
    once in this callback's turn, for the callbacks after it, and again at the next hook, for those
    logged since. One name can therefore be heard twice for a step, and the later value is right.
    """

    def __init__(self, include: list[str] | None, exclude: list[str] | None) -> None:
        self._wanted = NameFilter(include, exclude)
        self._names: dict[str, None] = {}
        self._watched: tuple[int, dict[str, Tensor]] | None = None
        self._unread: list[tuple[int, Mapping[str, Tensor | float]]] = []

    @abstractmethod
    def _add_scalar(self, name: str, step: int, value: float) -> None: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        writer_for(trainer).subscribe(self._receive)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        writer_for(trainer).unsubscribe(self._receive)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        writer_for(trainer).unsubscribe(self._receive)
        self._watched, self._unread = None, []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._set_aside(trainer)  # this step may log nothing, and then must not wait for a device

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if is_logging_step(trainer) and closes_window(trainer):
            self._watch(trainer, current_step(trainer))
            self._receive(pending_logs(trainer), current_step(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = current_step(trainer) - 1  # the axis has moved on, and Lightning steps back too
        self._watch(trainer, step)
        self._receive(pending_logs(trainer), step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)
        self._wanted.warn_unmatched(type(self).__name__, list(self._names))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._watch(trainer, current_step(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch(trainer, current_step(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def _watch(self, trainer: Trainer, step: int) -> None:
        """Take whatever Lightning logs from now until ``_flush`` to belong to ``step``."""
        self._flush(trainer)
        self._watched = step, dict(logged_so_far(trainer))

    def _flush(self, trainer: Trainer) -> None:
        self._set_aside(trainer)
        self._catch_up()

    def _set_aside(self, trainer: Trainer) -> None:
        """Keep what Lightning has logged since ``_watch``, without reading it yet."""
        if self._watched is not None:
            (step, before), self._watched = self._watched, None
            now = logged_so_far(trainer).items()
            self._unread.append((step, {name: v for name, v in now if before.get(name) is not v}))

    def _receive(self, scalars: Mapping[str, Tensor | float], step: int) -> None:
        self._unread.append((step, scalars))
        self._catch_up()

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        for step, scalars in unread:
            self._names |= dict.fromkeys(scalars)
            wanted = {name: value for name, value in scalars.items() if self._wanted(name)}
            values = [v.squeeze() if isinstance(v, Tensor) else v for v in wanted.values()]
            for name, number in zip(wanted, read_numbers(values), strict=True):
                self._add_scalar(name, step, number)


class ScalarHistory(ListeningCallback):
    """Keeps the last values of each logged scalar, from both ``self.log`` and the writer.

    List it before the callbacks that read it. It needs no logger, and is saved in checkpoints.
    The writer runs on rank 0 only, so other ranks get only ``self.log``.

    Args:
        max_length: How many values of each scalar to keep.
        include: Patterns for the names to keep. The default is all.
        exclude: Patterns for those to leave out.

    Example:
        >>> scalars = ScalarHistory()
        >>> scalars.latest("val/loss") is None, scalars.history("val/loss")
        (True, [])
    """

    def __init__(
        self,
        max_length: int = 1000,
        *,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
    ) -> None:
        super().__init__(include, exclude)
        max_length = check_count("max_length", max_length)
        self.max_length = max_length
        self._series: dict[str, deque[tuple[int, float]]] = {}
        self._state_key = state_key_of(self, max_length=max_length, **vars(self._wanted))

    @property
    def names(self) -> list[str]:
        """The scalars that have a value."""
        self._catch_up()
        return sorted(self._series)

    def latest(self, name: str) -> float | None:
        """Return a scalar's last value, or ``None`` if it has not been logged yet."""
        self._catch_up()
        return self._series[name][-1][1] if name in self._series else None

    def history(self, name: str) -> list[tuple[int, float]]:
        """Return a scalar's last values as ``(step, value)``, oldest first."""
        self._catch_up()
        return list(self._series.get(name, ()))

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        series = {name: self.history(name) for name in self.names}
        return stamp("checkpoint") | {"series": series}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("checkpoint", state_dict, "The state of ScalarHistory")
        self._series = {
            name: deque(((step, value) for step, value in points), self.max_length)
            for name, points in state_dict["series"].items()
        }
        self._names |= dict.fromkeys(self._series)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Checkpoints are written after the module's own hooks, which may have logged more.
        saved = checkpoint.get("callbacks", {})
        if self._watched and trainer.training and not trainer.interrupted and saved:
            self._receive(pending_logs(trainer), self._watched[0])
            saved[self.state_key] = self.state_dict()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_new_run(trainer) and trainer.ckpt_path is None:
            self._series.clear()

    def _add_scalar(self, name: str, step: int, value: float) -> None:
        points = self._series.setdefault(name, deque(maxlen=self.max_length))
        if points and points[-1][0] == step:
            points.pop()
        points.append((step, value))


class ScalarPrinter(ListeningCallback):
    """Prints a table of the last value of each scalar that was logged since the previous table.

    It prints on rank 0, around a progress bar if there is one. What is left is printed when
    training ends.

    Args:
        every_n_epochs: Print after every this many epochs.
        include: Patterns for the names to print. The default is all.
        exclude: Patterns for those to leave out.

    Example:
        >>> trainer = Trainer(callbacks=[ScalarPrinter(include=["val/*"])])
    """

    def __init__(
        self,
        every_n_epochs: int = 1,
        *,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
    ) -> None:
        super().__init__(include, exclude)
        self._schedule = Schedule(every_n_epochs=every_n_epochs)
        self._latest: dict[str, float] = {}
        self._ended: tuple[int, int] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._latest, self._ended = {}, None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        # The module's own hook comes after this one, so the table waits for the next.
        self._ended = trainer.current_epoch, current_step(trainer) - 1

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        if self._ended and fires(self._ended[0], self._schedule.every_n_epochs):
            self._print(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._print(trainer)

    def _add_scalar(self, name: str, step: int, value: float) -> None:
        self._latest[name] = value

    def _print(self, trainer: Trainer) -> None:
        latest, self._latest = self._latest, {}
        if not (latest and self._ended and trainer.is_global_zero):
            return
        width = max(map(len, latest))
        rows = [f"  {name:<{width}}  {latest[name]:>12.6g}" for name in sorted(latest)]
        table = "\n".join(["Epoch {}, step {}".format(*self._ended), *rows])
        with tqdm.external_write_mode():  # a bar's own `print` is silent once the bar has closed
            print(printable(table), flush=True)
