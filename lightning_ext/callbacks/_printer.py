"""A plain table of scalars after each epoch, for jobs whose output goes to a file."""

from lightning.pytorch import LightningModule, Trainer
from tqdm import tqdm

from lightning_ext._core import printable
from lightning_ext._lightning import current_step, fires
from lightning_ext.callbacks._shared._listening import ListeningCallback
from lightning_ext.callbacks._shared._schedule import Schedule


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
