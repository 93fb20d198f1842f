"""LightningModule bases, and metrics for them."""

from lightning_ext.modules._arguments import (
    find_class as find_class,
    is_run_folder as is_run_folder,
)
from lightning_ext.modules._checkpoint import (
    SECTION as SECTION,
    read_checkpoint as read_checkpoint,
    restore as restore,
)
from lightning_ext.modules._metrics import PerColumn
from lightning_ext.modules._module import MaskedLossModule
from lightning_ext.modules._optimizers import (
    LENGTH_ARGUMENTS as LENGTH_ARGUMENTS,
    RUN_LENGTH as RUN_LENGTH,
)
from lightning_ext.modules.sequence._classifier import Classifier, Prediction, SequenceClassifier
from lightning_ext.modules.sequence._regressor import SequenceRegressor
from lightning_ext.modules.sequence._tagger import Entity, TokenClassifier
from lightning_ext.modules.tasks._base import TopK as TopK
from lightning_ext.modules.tasks._tagging import (
    LEAST_PROBABILITY as LEAST_PROBABILITY,
    TagDecoder as TagDecoder,
    Tagging as Tagging,
)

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
