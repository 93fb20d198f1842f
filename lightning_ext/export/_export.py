"""From a trained model to a checked folder."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from lightning_ext._core import InputError, require
from lightning_ext.export._check import check_graph, check_tokenizer
from lightning_ext.export._folder import CONFIG, FORMAT, GRAPH, TOKENIZER, replacing_folder
from lightning_ext.export._graph import write_graph
from lightning_ext.export._served import Served
from lightning_ext.modules import Classifier, SequenceRegressor

_FORMAT_VERSION = 1


def export_onnx(model: Classifier | SequenceRegressor, folder: str | os.PathLike[str]) -> Path:
    """Write a folder that runs on ``onnxruntime`` and ``tokenizers`` alone, and return its path.

    It holds ``model.onnx``, ``config.json`` and, for a model of text, ``tokenizer.json``. The graph
    takes ``inputs`` and ``lengths`` of any batch size and length, and gives calibrated
    probabilities, or a regressor's estimates. The files are checked against the model before they
    are put in place. It needs the extra ``onnx``.

    Args:
        model: A trained model. It does not change: a copy is exported, in float32 and eval mode.
        folder: A folder that does not exist, is empty, or holds an earlier export.

    Raises:
        InputError: If ONNX cannot represent the model, or the export's outputs differ from it.

    Example:
        >>> from lightning_ext import SequenceClassifier
        >>> model = SequenceClassifier.load_from_checkpoint("best.ckpt")  # doctest: +SKIP
        >>> folder = export_onnx(model, "model")  # doctest: +SKIP
    """
    if not isinstance(model, Classifier | SequenceRegressor):
        raise InputError(
            f"The model is a {type(model).__name__}, but export takes a SequenceClassifier, a "
            "SequenceRegressor, a TokenClassifier or another Classifier. For a module with inputs "
            "of its own, call torch.onnx.export."
        )
    model._check_built()
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, extra="onnx", purpose="Exporting")
    with replacing_folder(folder) as new, torch.random.fork_rng(devices=[]):
        served = Served(_copy_of(model)).eval()
        batches = []
        if (tokenizer := model.data_spec.tokenizer) is not None:
            (new / TOKENIZER).write_text(tokenizer.standalone(), "utf-8")
            batches.append(check_tokenizer(new / TOKENIZER, tokenizer, words=served.per_position))
        write_graph(served, new / GRAPH)
        check_graph(new / GRAPH, served, batches)
        config = json.dumps(_config(served), indent=2, ensure_ascii=False)
        (new / CONFIG).write_text(config + "\n", "utf-8")
    return Path(folder).expanduser()


def _copy_of(model: Classifier | SequenceRegressor) -> Classifier | SequenceRegressor:
    try:
        with torch.inference_mode(False):
            twin = copy.deepcopy(model)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"The model is exported from a copy, but cannot be copied ({error}). Load it from its "
            "checkpoint, and export that."
        ) from error
    return twin.to("cpu", torch.float32).requires_grad_(False)


def _config(served: Served) -> dict[str, Any]:
    task: Any = served.model._current_task()
    spec = served.model.data_spec
    tokenizer, thresholds = spec.tokenizer, getattr(task, "thresholds", None)
    return {
        "format": FORMAT,
        "format_version": _FORMAT_VERSION,
        "task": task.name,
        "labels": list(task.labels),
        "thresholds": thresholds and list(thresholds),
        "tag_scheme": getattr(spec, "tag_scheme", None),
        "pairs": tokenizer is not None and tokenizer.separator is not None,
        "max_length": tokenizer and tokenizer.max_length,
        "input_size": served.model._blueprint.sizes.input_size,
    }
