"""LightningModule bases."""

from lightning_ext.modules._masked import MaskedLossModule
from lightning_ext.modules._restorable import SECTION as SECTION, read_checkpoint as read_checkpoint
from lightning_ext.modules._sequence_classifier import Prediction, SequenceClassifier
from lightning_ext.modules._serialise import find_class as find_class
from lightning_ext.modules._token_classifier import TokenClassifier

__all__ = ["MaskedLossModule", "Prediction", "SequenceClassifier", "TokenClassifier"]
