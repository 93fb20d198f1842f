"""The recent values of every scalar, for other callbacks to act on."""

from collections import deque
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ext._core import check_count, check_format_version
from lightning_ext._lightning import pending_logs
from lightning_ext.callbacks._shared._listening import ListeningCallback
from lightning_ext.callbacks._shared._schedule import is_new_run

FORMAT_VERSION = 1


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
        self._state_key = self._generate_state_key(max_length=max_length, **vars(self._wanted))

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
        return {"format_version": FORMAT_VERSION, "series": series}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        found = state_dict.get("format_version")
        check_format_version("The state of ScalarHistory", found, FORMAT_VERSION)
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
        if self._unsettled and trainer.training and not trainer.interrupted and saved:
            self._receive(pending_logs(trainer), self._unsettled[0])
            saved[self.state_key] = self.state_dict()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_new_run(trainer) and trainer.ckpt_path is None:
            self._series.clear()

    def _add_scalar(self, name: str, step: int, value: float) -> None:
        points = self._series.setdefault(name, deque(maxlen=self.max_length))
        if points and points[-1][0] == step:
            points.pop()
        points.append((step, value))
