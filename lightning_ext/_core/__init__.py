"""What every layer shares: errors, arguments, masks, logged keys, files and private names."""

from lightning_ext._core import _logged_keys as logged_keys
from lightning_ext._core._arguments import construct, constructor_parameters, name_arguments
from lightning_ext._core._errors import (
    InputError,
    MissingExtraError,
    UntestedVersionError,
    check_choice,
    check_count,
    check_format_version,
    check_fraction,
    require,
    uses_private_names,
)
from lightning_ext._core._files import replacing
from lightning_ext._core._masks import KnowsPadding, align, align_mask, length_mask, readable, send
from lightning_ext._core._reading import read_arrays, read_numbers, read_squared_norms
from lightning_ext._core._redaction import redact
from lightning_ext._core._torch import (
    current_mode,
    inside_backward,
    inside_transform,
    is_compiled,
    is_compiled_function,
    map_tensors,
    multiply_all,
    pop_mode,
    push_mode,
    registries,
    set_registries,
    tensors_in,
    uncompiled,
    viewed_tensor,
)

__all__ = [
    "InputError",
    "KnowsPadding",
    "MissingExtraError",
    "UntestedVersionError",
    "align",
    "align_mask",
    "check_choice",
    "check_count",
    "check_format_version",
    "check_fraction",
    "construct",
    "constructor_parameters",
    "current_mode",
    "inside_backward",
    "inside_transform",
    "is_compiled",
    "is_compiled_function",
    "length_mask",
    "logged_keys",
    "map_tensors",
    "multiply_all",
    "name_arguments",
    "pop_mode",
    "push_mode",
    "read_arrays",
    "read_numbers",
    "read_squared_norms",
    "readable",
    "redact",
    "registries",
    "replacing",
    "require",
    "send",
    "set_registries",
    "tensors_in",
    "uncompiled",
    "uses_private_names",
    "viewed_tensor",
]
