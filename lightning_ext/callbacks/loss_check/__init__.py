"""Say why the loss does not fall when gradients do flow."""

from lightning_ext.callbacks.loss_check._callback import (
    LossCheck,
    LossCheckError,
    LossCheckWarning,
    check_loss,
)

__all__ = ["LossCheck", "LossCheckError", "LossCheckWarning", "check_loss"]
