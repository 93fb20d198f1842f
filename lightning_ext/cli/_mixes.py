"""Refuse a ``--model`` and a ``--data`` that cannot work together, before a batch shows it."""

from lightning_ext._core import InputError
from lightning_ext.data import FeatureSequenceData, TextClassificationData, TokenClassificationData
from lightning_ext.modules import Classifier, MaskedLossModule
from lightning_ext.text import KeepsDataSpec


def check_mix(model: object, data: object) -> None:
    """Check the kind of input. The DataModule checks the kind of target itself."""
    name, of_data = type(model).__name__, type(data).__name__
    if type(model) in (MaskedLossModule, Classifier):
        raise InputError(
            f"--model is {name}, a base class with no forward. Use SequenceClassifier, "
            "SequenceRegressor, TokenClassifier, or your own subclass as my_module.MyModel."
        )
    if not isinstance(model, KeepsDataSpec):
        return
    spec = model.data_spec
    if spec.tokenizer is not None and isinstance(data, FeatureSequenceData):
        raise InputError(
            f"This {name} reads texts, but {of_data} gives arrays of numbers. Leave --data out, "
            "and name a file of texts with a flag such as --data.predict_file."
        )
    gives_texts = isinstance(data, TextClassificationData | TokenClassificationData)
    if spec.feature_mean is not None and gives_texts:
        raise InputError(
            f"This {name} was trained on arrays of numbers, but {of_data} gives texts. Leave "
            "--data out, and name a file of arrays with a flag such as --data.predict."
        )
