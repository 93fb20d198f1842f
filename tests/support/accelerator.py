"""CUDA and the simulated device behind one interface, for ``tests/gpu`` and the benchmarks."""

import contextlib
import warnings
from itertools import pairwise

import torch
from lightning.pytorch import Callback

from tests.support.trainers import quiet_trainer


class Cuda:
    device = torch.device("cuda", 0)
    is_real = True

    def options(self):
        """Return the Trainer's arguments."""
        return {"accelerator": "cuda", "devices": 1}

    @contextlib.contextmanager
    def counting_waits(self):
        """Yield a function that says how often the host has waited for the device so far."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield lambda: sum("called a synchronizing" in str(w.message) for w in caught)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    def trainer(self, **options):
        return quiet_trainer(**self.options() | options)

    def waits_in_fit(self, model, *data, callbacks=(), **options):
        """Return the waits from each batch's start to the next one's, in training and validation.

        The last batch of each is left out, since the epoch's end follows it.
        """
        with self.counting_waits() as waits:
            marks = _Marks(waits)
            self.trainer(callbacks=[marks, *callbacks], **options).fit(model, *data)
        return [[b - a for a, b in pairwise(own)] for own in (marks.training, marks.validation)]


class Simulated(Cuda):
    is_real = False

    def __init__(self):
        from tests.support import simulated

        self._backend, self.device = simulated, simulated.DEVICE

    def options(self):
        backend = self._backend
        return {"accelerator": backend.Accelerator(), "strategy": backend.Strategy(), "devices": 1}

    @contextlib.contextmanager
    def counting_waits(self):
        self._backend.WAITS.clear()
        yield self._backend.WAITS.__len__


class _Marks(Callback):
    def __init__(self, waits):
        self.waits, self.training, self.validation = waits, [], []

    def on_train_batch_start(self, *_):
        self.training.append(self.waits())

    def on_validation_batch_start(self, *_):
        self.validation.append(self.waits())
