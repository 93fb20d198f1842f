"""A tensor that is saved with the weights, and that nothing in training may touch."""

import torch
from torch import Tensor, nn

from lightning_ext._core import send


class Constant(nn.Module):
    """Holds a lookup table.

    As a buffer, it would be rounded off by weight averaging and by half precision, and copied on
    every step by DDP and `StepGuard`.

    Attributes:
        value: The table, on the CPU.
    """

    value: Tensor
    _sent: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.set_extra_state(value)

    def on(self, device: torch.device) -> Tensor:
        """Return the table on a device. It is sent there once."""
        if self._sent.device != device:
            # Validation may come first, and training needs the table too.
            with torch.inference_mode(False):
                self._sent = send(self.value, device)
        return self._sent

    def get_extra_state(self) -> Tensor:
        return self.value

    def set_extra_state(self, state: Tensor) -> None:
        self.value = self._sent = state.cpu()
