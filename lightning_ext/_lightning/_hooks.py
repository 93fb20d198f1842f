"""Hooks."""

from typing import Any

import torch
from lightning.pytorch import LightningModule


class SeesBatchesMove(LightningModule):
    """A module with a hook that runs before each batch leaves the CPU.

    The public transfer hooks will not do: a DataModule's replace them, and Lightning warns when a
    module has one beside any DataModule.
    """

    def _before_move(self, batch: Any, device: torch.device) -> Any:
        """Return the batch that is to be moved to an accelerator."""
        return batch

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        if (target := device or self.device).type != "cpu":
            batch = self._before_move(batch, target)
        return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
