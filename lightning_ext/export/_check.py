"""Run the written files as a user will, and compare them with the model."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_ext._core import InputError, length_mask
from lightning_ext.export._graph import cannot_hold
from lightning_ext.export._served import Batch, Served
from lightning_ext.text import Tokenizer

_TOLERANCE = 1e-4
_FATAL_ONLY = 4  # onnxruntime's log level: its errors are raised too
_UNUSUAL = (
    "",
    " \t\n",
    "It's 9:30, NOT the  end...\r\n(see https://example.org/?a=1)",
    "Crème bru\u0302le\u0301e, STRA\u1e9eE, \u0130stanbul, \ufb01n\u00a0\uff21\u00b2",
    "東京タワー 한국어 ภาษาไทย مرحبا",
    "\U0001f469\u200d\U0001f4bb \x00\u200b\ufffd",
    "[SEP] [PAD] [UNK] <s> </s> <0x41> ▁",
    "x" * 300,
)


def check_tokenizer(path: Path, tokenizer: Tokenizer, *, words: bool) -> Batch:
    """Refuse a file whose ids are not the model's, and return the ids that it was tried on.

    Args:
        path: The ``tokenizer.json``.
        tokenizer: The model's.
        words: Whether the model reads texts that are split into words.
    """
    exported, size = tokenizers.Tokenizer.from_file(str(path)), tokenizer.vocab_size
    known = tokenizer.decode(list(range(size // 2, size, size // 100 + 1)))
    long = f"{known} a " * (tokenizer.max_length // len([*known.split(), "a"]) + 1)
    texts: list[Any] = [*_UNUSUAL, known[:40], long]
    if words:
        texts = [text.split() for text in texts]
    elif tokenizer.separator is not None:
        texts = list(pairwise(["", *texts, 2 * long, long, long, "a"]))
    encoded = tokenizer.encode_words(texts) if words else tokenizer.encode(texts)
    lengths = torch.from_numpy(np.diff(encoded.offsets))
    rows = torch.tensor(encoded.ids).long().split(lengths.tolist())
    found = exported.encode_batch(texts, is_pretokenized=words)
    for text, own, other in zip(texts, rows, found, strict=True):
        if own.tolist() != other.ids:
            raise InputError(
                f"The exported tokenizer does not give the model's ids for {ascii(text)[:80]}. "
                "Nothing was written. Serve the checkpoint with torch."
            )
    return pad_sequence(list(rows), batch_first=True), lengths


def check_graph(path: Path, served: Served, batches: Sequence[Batch]) -> None:
    """Refuse a graph whose answers are not the model's, on ``batches`` and on other shapes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    batches = [*batches, *_other_shapes(served)]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        outputs = [
            session.run(None, {"inputs": inputs.numpy(), "lengths": lengths.numpy()})[0]
            for inputs, lengths in batches
        ]
    except Exception as error:  # onnxruntime's errors share no other base
        raise cannot_hold(served, f"onnxruntime says {str(error).strip()[:300]}") from error
    for batch, output in zip(batches, outputs, strict=True):
        if not (gap := _largest_gap(torch.from_numpy(output), served, batch)) <= _TOLERANCE:
            raise cannot_hold(
                served,
                f"for inputs of shape {tuple(batch[0].shape)}, the graph's {served.output_name} "
                f"differ from the model's by {gap:.2g}",
            )


def _other_shapes(served: Served) -> list[Batch]:
    longest = served.longest
    shapes = [[0, 0], [1], [2], [0, 1], [3, 5, 0, 4, 1], [33, 20], [longest, longest // 2]]
    shapes = [[min(length, longest) for length in lengths] for lengths in shapes]
    return [served.random_batch(lengths, max(lengths)) for lengths in shapes]


@torch.no_grad()
def _largest_gap(output: torch.Tensor, served: Served, batch: Batch) -> float:
    """Compare probabilities as they are, and estimates on the scale of their columns."""
    inputs, lengths = batch
    filled = inputs if inputs.shape[1] else inputs.new_zeros(len(inputs), 1, *inputs.shape[2:])
    expected = served(filled, lengths)
    if served.per_position:
        expected = expected[:, : inputs.shape[1]]
    if output.shape != expected.shape:
        return float("inf")
    spread = torch.tensor(getattr(served.model._task, "spreads", None) or 1.0)
    gaps = (output - expected).abs() / spread.maximum(expected.abs() / 100)
    if served.per_position:
        gaps = gaps[length_mask(lengths, inputs)]
    return float(gaps.max()) if gaps.numel() else 0.0
