"""LightningModule bases."""

from lightning_ext.modules._masked import MaskedLossModule
from lightning_ext.modules._sequence_classifier import Prediction, SequenceClassifier
from lightning_ext.modules._token_classifier import TokenClassifier

__all__ = ["MaskedLossModule", "Prediction", "SequenceClassifier", "TokenClassifier"]
