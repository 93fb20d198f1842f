"""Trace a batch that has run before."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ext._core import RandomState, copy_of
from lightning_ext._diagnosis._inventory import take_inventory
from lightning_ext._diagnosis._tracing._trace import Rewrite, Trace
from lightning_ext._lightning import Outcome, Rehearsal


@dataclass
class MicroBatch:
    """What it takes to run one again. ``batch`` is ``None`` if it was not kept."""

    index: int
    batch: Any
    random: RandomState
    losses: list[Tensor] = field(default_factory=list)


def traced_run(
    micro: MicroBatch,
    rehearsal: Rehearsal,
    trainer: Trainer,
    rewrite: Rewrite | None = None,
    prepare: Callable[[], None] = lambda: None,
) -> tuple[Outcome, Trace]:
    """Run it on the model as it was when the rehearsal began, and as ``prepare`` then leaves it."""
    model, batch = trainer.lightning_module, copy_of(micro.batch)
    rehearsal.reset()
    prepare()
    inventory = take_inventory(model)
    trace = Trace(model, inventory.parameters, inventory.modules, batch, rewrite)
    trace.start()
    try:
        return rehearsal.step(batch, micro.index, micro.random, on_loss=trace.note_loss), trace
    finally:
        trace.stop()
