"""Which codec serves a model's task, and what to say when the data cannot serve it."""

from abc import ABC, abstractmethod
from typing import Literal

from lightning_ext._core import InputError, check_choice
from lightning_ext.data._codecs import ClassCodec, Codec, LabelSetCodec, NumberCodec
from lightning_ext.data._values import MULTILABEL, REGRESSOR, TAGGER
from lightning_ext.text import TaskName

RowTask = Literal["multiclass", "multilabel", "regression"]

_CODECS: dict[str, Codec] = {c.task: c for c in (ClassCodec(), LabelSetCodec(), NumberCodec())}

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


class FollowsTask(ABC):
    """The part of a DataModule that keeps its codec in step with the model's task."""

    _codec: Codec = ClassCodec()
    _asked: tuple[TaskName | None, str]  # the task that the data insists on, and what in it does
    _task_is_open: bool  # whether the rows may still decide

    def _ask_for(self, task: RowTask | None) -> None:
        """Take the constructor's argument."""
        check_choice("task", task, (None, *_CODECS))
        if task is None:
            self._asked = "tagging" if self._codec.per_position else None, type(self).__name__
        else:
            self._asked, self._codec = (task, f"the data's task={task!r}"), _CODECS[task]
        self._task_is_open = self._asked[0] is None

    def _follow(self, task: TaskName | None) -> None:
        """Read the labels as a model of this task takes them, or refuse the model."""
        if task is None:
            return
        _check_task(task, *self._asked)
        self._task_is_open = False
        if _CODECS.get(task, self._codec).task != self._codec.task:
            self._codec = _CODECS[task]
            self._start_over()

    @abstractmethod
    def _start_over(self) -> None:
        """Drop what was read and chosen for another task."""


def _check_task(model: TaskName, data: TaskName | None, reason: str) -> None:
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
