"""How a batch is read: its standard forms, and how its inputs reach ``forward``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ext._utils.devices import derived, host_copies
from lightning_ext._utils.errors import InputError
from lightning_ext.encoders import as_lengths
from lightning_ext.modules._objective import ONLY


@dataclass(frozen=True)
class Keywords:
    """The inputs of a dictionary batch, which go to ``forward`` by name where it takes them so."""

    batch: Mapping[str, Any]
    targets: tuple[str, ...]  # the keys that are not inputs


class Parts(NamedTuple):
    """A standard batch. With several losses, ``target`` and ``mask`` may be dictionaries."""

    inputs: Any
    target: Any
    mask: Any = None


def split(batch: Any, names: Sequence[str]) -> Parts | None:
    """Return a batch's parts for the losses of these names, unless it has another form."""
    if isinstance(batch, Mapping):
        inputs = Keywords(batch, ("labels", *names))
        own = {name: batch[name] for name in names if name in batch}
        if "labels" in batch and not own:
            return Parts(inputs, batch["labels"])
        more = batch.get("labels")
        return (
            None
            if ONLY in names
            else Parts(inputs, {**more, **own} if isinstance(more, Mapping) else own)
        )
    if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
        return None
    is_target = isinstance(batch[1], Tensor if ONLY in names else (Tensor, Mapping))
    return Parts(*batch) if is_target else None


def other_form(batch: Any) -> InputError:
    """Return the error for a batch that `split` cannot read."""
    size = f" of {len(batch)}" if isinstance(batch, (tuple, list)) else ""
    return InputError(
        f"The batch is a {type(batch).__name__}{size}, but must be (inputs, targets), "
        "(inputs, targets, mask) or a dictionary with labels. For another form, override "
        "forward_batch."
    )


def padded_sequences(batch: Any) -> tuple[Tensor, Tensor] | None:
    """Return ``(inputs, lengths)`` if the batch starts with them, or is a Hugging Face one."""
    match batch:
        case [[Tensor() as inputs, Tensor() | np.ndarray() | [Integral(), *_] as lengths], *_]:
            return inputs, as_lengths(lengths)
        case {"input_ids": Tensor() as ids, "attention_mask": Tensor() as real} if real.ndim == 2:
            return ids, derived(lambda real: real.sum(1).long(), real)
    return None


def _check_right_padding(batch: Any) -> None:
    """Refuse an ``attention_mask`` that lengths cannot describe, if its values can be read."""
    real = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    known = host_copies(real) if isinstance(real, Tensor) else None
    if known and (known[0][:, 1:] > known[0][:, :-1]).any():
        raise InputError(
            "attention_mask has padding before a token, but a classifier's inputs are padded on "
            "the right. Set the tokenizer's padding_side to 'right'."
        )


def call_forward(module: nn.Module, inputs: Any, *, takes_sequences: bool = False) -> Any:
    """Call a module with inputs: by name, unpacked from a tuple or a list, or as they are."""
    if not isinstance(inputs, Keywords):
        return module(*inputs) if isinstance(inputs, (tuple, list)) else module(inputs)
    names, required, takes_any = _keywords_of(type(module))
    given = {k: v for k, v in inputs.batch.items() if k not in inputs.targets}
    chosen = {k: v for k, v in given.items() if takes_any or k in names}
    if chosen and all(name in chosen for name in required):
        return module(**chosen)
    if takes_sequences and (sequences := padded_sequences(inputs.batch)) is not None:
        _check_right_padding(inputs.batch)
        return module(*sequences)
    if len(required) > 1:
        raise InputError(
            f"forward needs {', '.join(required)}, but the batch has {', '.join(given)}. Give "
            "them the same names, or override forward_batch."
        )
    return module(inputs.batch)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keywords_of(cls: Any) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    return _parameters_of(cls.forward)


@lru_cache(maxsize=64)
def _parameters_of(method: Any) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Return a method's named parameters, those without a default, and if it takes any name."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = tuple(p.name for p in named if p.default is p.empty)
    return tuple(p.name for p in named), required, any(p.kind is p.VAR_KEYWORD for p in parameters)


def inputs_of(batch: Any, forward: Callable[..., Any], names: Sequence[str]) -> Any:
    """Return the inputs of a batch to predict on, which may or may not have targets."""
    if isinstance(batch, Mapping):
        return Keywords(batch, ("labels", *names))
    if not isinstance(batch, (tuple, list)):
        return batch
    return batch if not _fits(forward, batch[0]) and _fits(forward, batch) else batch[0]


def _fits(forward: Callable[..., Any], inputs: Any) -> bool:
    try:
        inspect.signature(forward).bind(*inputs if isinstance(inputs, (tuple, list)) else [inputs])
    except TypeError:
        return False
    return True


def check_rows_are_kept(batch: Any, output: Any, target: Any) -> None:
    """Refuse a prediction for which a bare tensor's first two rows were ``(inputs, targets)``."""
    if target is None or not isinstance(batch, Tensor) or not isinstance(output, Tensor):
        return
    if getattr(target, "shape", None) == batch.shape[1:] and (
        output.shape[:1] != batch.shape[:1] or len(batch) == 2 > output.ndim
    ):
        raise InputError(
            f"forward_batch gave shape {tuple(output.shape)} for a tensor of {len(batch)} rows, "
            "and took one row for the targets. Predict on TensorDataset(inputs)."
        )
