"""Which codec serves a model's task, and what to say when the data cannot serve it."""

from typing import Literal

from lightning_ext._core import InputError
from lightning_ext.data._codecs import ClassCodec, Codec, LabelSetCodec, NumberCodec
from lightning_ext.data._values import MULTILABEL, REGRESSOR, TAGGER
from lightning_ext.text import TaskName

RowTask = Literal["multiclass", "multilabel", "regression"]

CODECS: dict[str, Codec] = {c.task: c for c in (ClassCodec(), LabelSetCodec(), NumberCodec())}

_PREDICTS = {
    "multiclass": "one class for each row",
    "multilabel": "several labels for each row",
    "regression": "numbers",
    "tagging": "a tag for each word",
}
_MODELS = {
    "multiclass": 'SequenceClassifier with task="multiclass" (--model SequenceClassifier)',
    "multilabel": f"SequenceClassifier with {MULTILABEL}",
    "regression": REGRESSOR,
    "tagging": "TokenClassifier (--model TokenClassifier)",
}


def check_task(model: TaskName, data: TaskName | None, reason: str) -> None:
    """Refuse a model whose task is not the data's, which ``reason`` has settled if anything has."""
    if data is None and model == "tagging":
        raise InputError(
            f"The model predicts {_PREDICTS[model]}, but {reason} has labels for whole rows. Use "
            f"{TAGGER}, or for these rows SequenceClassifier (--model SequenceClassifier)."
        )
    if data not in (None, model):
        other = "TextClassificationData" if data == "tagging" else f"leave {reason} out"
        other = "TokenClassificationData" if model == "tagging" else other
        raise InputError(
            f"The model predicts {_PREDICTS[model]}, but {reason} gives {_PREDICTS[str(data)]}. "
            f"Use {_MODELS[str(data)]}, or {other}."
        )
