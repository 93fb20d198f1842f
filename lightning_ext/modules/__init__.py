"""LightningModule bases, and metrics for them."""

from lightning_ext.modules._checkpoint import SECTION as SECTION, read_checkpoint as read_checkpoint
from lightning_ext.modules._classifier._base import Classifier
from lightning_ext.modules._classifier._regressor import SequenceRegressor
from lightning_ext.modules._classifier._sequence import Prediction, SequenceClassifier
from lightning_ext.modules._classifier._token import Entity, TokenClassifier
from lightning_ext.modules._module import MaskedLossModule
from lightning_ext.modules._per_column import PerColumn
from lightning_ext.modules._trust import find_class as find_class, is_run_folder as is_run_folder

__all__ = [
    "Classifier",
    "Entity",
    "MaskedLossModule",
    "PerColumn",
    "Prediction",
    "SequenceClassifier",
    "SequenceRegressor",
    "TokenClassifier",
]
