"""Losses that padding and missing targets never reach: functions and modules."""

from lightning_ext.losses._base import MaskedLoss, MaskedLossBase
from lightning_ext.losses._binary import (
    MaskedBCEWithLogitsLoss,
    masked_binary_cross_entropy_with_logits,
)
from lightning_ext.losses._checks import first_outside as first_outside
from lightning_ext.losses._cross_entropy import (
    MaskedCrossEntropyLoss,
    masked_cross_entropy,
    mean_of_possible as mean_of_possible,
)
from lightning_ext.losses._ctc import MaskedCTCLoss
from lightning_ext.losses._linear import masked_linear_cross_entropy
from lightning_ext.losses._regression import (
    MaskedHuberLoss,
    MaskedL1Loss,
    MaskedMSELoss,
    masked_huber_loss,
    masked_l1_loss,
    masked_mse_loss,
)
from lightning_ext.losses._terms import (
    LOSS_TERMS_KEY as LOSS_TERMS_KEY,
    NAMED_TERMS_KEY as NAMED_TERMS_KEY,
    LossTerms,
    at_least_float32 as at_least_float32,
)
from lightning_ext.losses._uncertainty import (
    MaskedGaussianNLLLoss,
    MaskedQuantileLoss,
    masked_gaussian_nll_loss,
    masked_quantile_loss,
)

__all__ = [
    "LossTerms",
    "MaskedBCEWithLogitsLoss",
    "MaskedCTCLoss",
    "MaskedCrossEntropyLoss",
    "MaskedGaussianNLLLoss",
    "MaskedHuberLoss",
    "MaskedL1Loss",
    "MaskedLoss",
    "MaskedLossBase",
    "MaskedMSELoss",
    "MaskedQuantileLoss",
    "masked_binary_cross_entropy_with_logits",
    "masked_cross_entropy",
    "masked_gaussian_nll_loss",
    "masked_huber_loss",
    "masked_l1_loss",
    "masked_linear_cross_entropy",
    "masked_mse_loss",
    "masked_quantile_loss",
]
