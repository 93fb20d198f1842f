"""The global random generators' state, to repeat a step or to resume a run."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class RandomState(NamedTuple):
    """Python's, NumPy's, and torch's on the CPU and on one accelerator."""

    python: Any
    numpy: Any
    by_device_type: dict[str, Tensor]

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        """Read it. That does not wait for the device."""
        states = {"cpu": torch.get_rng_state()}
        if module := _generator_module(device):
            states[device.type] = module.get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), states)

    def restore(self, device: torch.device) -> None:
        """Set it, on ``device`` too if it was read from one of that type."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.by_device_type["cpu"].cpu())
        if device.type in self.by_device_type and (module := _generator_module(device)):
            module.set_rng_state(self.by_device_type[device.type].cpu(), device)

    def storable(self) -> tuple[Any, ...]:
        """Return the fields in a form that loads with ``weights_only=True``."""
        name, key, *rest = self.numpy
        return self.python, (name, np.asarray(key).tolist(), *rest), self.by_device_type


def _generator_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
