"""One file for each kind of target: its loss, checks, scores, decoding and prediction columns."""

from lightning_ext.modules._tasks._base import NamedTask, Task
from lightning_ext.modules._tasks._calibration import Calibration
from lightning_ext.modules._tasks._classes import ClassTask
from lightning_ext.modules._tasks._multiclass import Multiclass
from lightning_ext.modules._tasks._multilabel import Multilabel
from lightning_ext.modules._tasks._regression import Regression
from lightning_ext.modules._tasks._tagging import Tagged as Tagged, Tagging

__all__ = [
    "Calibration",
    "ClassTask",
    "Multiclass",
    "Multilabel",
    "NamedTask",
    "Regression",
    "Tagging",
    "Task",
]
