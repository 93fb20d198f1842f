"""What depends on the Trainer's strategy and precision."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
)
from lightning.pytorch.strategies.xla import XLAStrategy
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from lightning_ext.callbacks.gradient_flow._report import Report, merge
from lightning_ext.callbacks.gradient_flow._trace import is_compiled


def hides_gradients(trainer: Trainer) -> bool:
    """Say whether the strategy keeps gradients where the check cannot read them."""
    return isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | XLAStrategy)


def is_sharded(trainer: Trainer) -> bool:
    """Say whether the model swaps its parameters for gathered copies while it runs."""
    return isinstance(trainer.strategy, ModelParallelStrategy)


def why_untraceable(trainer: Trainer) -> str | None:
    """Say why operations cannot be followed, if they cannot."""
    if is_compiled(trainer.lightning_module):
        return "the model is compiled"
    if is_sharded(trainer):
        return "the model is sharded"
    return None


def forbids_unused_parameters(trainer: Trainer) -> bool:
    """Say whether DDP will raise if a parameter gets no gradient."""
    model = trainer.strategy.model
    return isinstance(model, DistributedDataParallel) and not (
        model.find_unused_parameters or model.static_graph
    )


def loss_scale(trainer: Trainer) -> float | None:
    """Return the ``GradScaler``'s factor, if there is one. It waits for the device."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return float(scaler.get_scale()) if scaler is not None and scaler.is_enabled() else None


def merge_over_ranks(report: Report, trainer: Trainer) -> Report:
    """Give every rank the same report, so that all of them decide alike with one collective."""
    if trainer.world_size == 1:
        return report
    reports = [report] * distributed.get_world_size()
    distributed.all_gather_object(reports, report)
    return merge(reports)
