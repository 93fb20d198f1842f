"""Build an encoder without wiping the layers that it may have learned already."""

import copy
import warnings
from typing import Any

from torch import Tensor, nn

from lightning_ext._core import registries, set_registries

_BUILT_FOR = "_lightning_ext_input_size"


def built_width(encoder: nn.Module) -> int | None:
    """Return the width of the inputs that `build_encoder` made an encoder's layers for, if any."""
    return vars(encoder).get(_BUILT_FOR) if _shapes(encoder) else None


def build_encoder(encoder: Any, width: int, *, keep: bool = True) -> Any:
    """Return the encoder, ready for inputs of this width.

    With ``keep``, layers that it has already stay as they are. If they do not fit the width, the
    result is a copy with new ones, and any other model that uses the encoder is not harmed.
    """
    if keep and built_width(encoder) == width:
        return encoder
    if not keep or not _shapes(encoder):
        encoder.build(width)
    else:  # built by hand, for another width, or with some layers from its constructor
        trial = copy.copy(encoder)
        set_registries(trial, *map(copy.copy, registries(encoder)))
        trial.build(width)
        if _put_back_layers(encoder, trial):
            vars(encoder).update(vars(trial))
        else:
            encoder = trial
            warnings.warn(
                f"The {type(encoder).__name__} has layers that do not fit inputs of width {width}, "
                "so this model uses a copy with new weights. To keep them, give it the "
                "embedding_dim or input_size that they were trained with.",
                stacklevel=2,
            )
    vars(encoder)[_BUILT_FOR] = width
    return encoder


def _put_back_layers(encoder: nn.Module, trial: nn.Module) -> bool:
    """Give ``trial`` the encoder's own layers in place of its new ones, if all have their shape."""
    replaced = [
        (new, name, layer)
        for old, new in zip(registries(encoder), registries(trial), strict=True)
        for name, layer in old.items()
        if _shapes(layer) and new.get(name) is not layer
    ]
    if any(_shapes(new.get(name)) != _shapes(layer) for new, name, layer in replaced):
        return False
    for new, name, layer in replaced:
        new[name] = layer
    return True


def _shapes(layer: object) -> dict[str, Any]:
    tensors = layer.state_dict(keep_vars=True) if isinstance(layer, nn.Module) else {"": layer}
    return {
        name: tensor.shape
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    }
