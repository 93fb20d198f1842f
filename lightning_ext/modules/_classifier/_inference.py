"""Run a model on encoded texts, outside a Trainer."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_ext._core import check_count
from lightning_ext.text import EncodedTexts


@torch.no_grad()
def logits_by_row(model: LightningModule, texts: EncodedTexts, batch_size: int) -> list[Tensor]:
    """Return each text's logits on the CPU. The model runs in eval mode, and is left as it was."""
    batch_size = check_count("batch_size", batch_size)
    lengths = torch.from_numpy(np.diff(texts.offsets))
    if not len(lengths):
        return []
    if texts.num_cut:
        message = f"{texts.num_cut:,} texts were truncated at the model's max_length."
        warnings.warn(message, stacklevel=5)
    rows = torch.from_numpy(texts.ids).long().split(lengths.tolist())
    logits: dict[int, Tensor] = {}
    with in_eval_mode(model):
        for batch in lengths.argsort().split(batch_size):  # by length, to save padding
            indices = batch.tolist()
            ids = pad_sequence([rows[index] for index in indices], batch_first=True)
            output = model(ids.to(model.device), lengths[batch].to(model.device))
            logits.update(zip(indices, output.float().cpu(), strict=True))
    return [logits[index] for index in range(len(rows))]


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, and afterwards each of its modules back in its own."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
