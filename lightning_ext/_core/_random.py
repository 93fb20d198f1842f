"""The global random generators' state, to repeat a step or to resume a run."""

import ctypes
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
    numpy_bytes: bytes | None = None

    @classmethod
    def now(cls, device: torch.device, like: "RandomState | None" = None) -> "RandomState":
        """Read it, without waiting for the device. An earlier one, ``like``, makes that quicker."""
        states = {"cpu": torch.get_rng_state()}
        if module := _generator_module(device):
            states[device.type] = module.get_rng_state(device)
        raw = _numpy_bytes()
        # NumPy is slow to hand its state out, and seldom used. It may hold a spare normal number.
        if like is not None and raw is not None and raw == like.numpy_bytes and not like.numpy[3]:
            return cls(random.getstate(), like.numpy, states, raw)
        return cls(random.getstate(), np.random.get_state(), states, raw)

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


def _numpy_bytes() -> bytes | None:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, 625 * 4)  # its key and its position


def _generator_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
