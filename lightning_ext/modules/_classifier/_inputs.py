"""Check a classifier's inputs against its sizes."""

from torch import Tensor

from lightning_ext._core import InputError, host_copies, length_mask
from lightning_ext.encoders import check_lengths
from lightning_ext.modules._classifier._blueprint import Sizes


def check_inputs(inputs: Tensor, lengths: Tensor, sizes: Sizes) -> None:
    """Refuse what a model of these sizes cannot read. It never syncs with a device."""
    width = sizes.input_size
    expected = f"floats of shape [batch, time, {width}]" if width else "ids of shape [batch, time]"
    if not isinstance(inputs, Tensor):
        raise InputError(f"inputs is a {type(inputs).__name__}, but must hold {expected}.")
    has_shape = inputs.ndim >= 2 and inputs.shape[2:] == ((width,) if width else ())
    if not has_shape or inputs.is_floating_point() != bool(width):
        raise InputError(
            f"inputs has shape {tuple(inputs.shape)} and dtype {inputs.dtype}, but must hold "
            f"{expected}."
        )
    check_lengths(lengths, inputs)
    if sizes.vocab_size and inputs.numel() and (known := host_copies(inputs, lengths)):
        _check_ids(known[0], known[1], sizes.vocab_size)


def _check_ids(ids: Tensor, lengths: Tensor, vocab_size: int) -> None:
    """Refuse a token id outside the vocabulary. Any id may stand in the padding."""
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= vocab_size:
        real = ids[length_mask(lengths, ids)].long()
        if len(stray := real[(real < 0) | (real >= vocab_size)]):
            raise InputError(
                f"inputs holds the token id {int(stray[0])}, but vocab_size is {vocab_size}, so "
                f"ids must be from 0 to {vocab_size - 1}."
            )
