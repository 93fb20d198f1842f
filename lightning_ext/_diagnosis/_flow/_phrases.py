"""The fixed words of the findings."""

from collections import defaultdict
from collections.abc import Iterable

from lightning_ext._diagnosis._tracing._lineage import LEAVES_TORCH

HEADLINES = {
    "no_gradient": "No gradient reaches {}",
    "zero_gradient": "The gradient is all zero for {}",
    "non_finite_gradient": "NaN or inf is in the gradient of {}",
    "not_in_optimizer": "No optimizer updates {}",
    "not_in_model": "The model no longer has {} of an optimizer",
    "unregistered_layer": "The model does not register {}",
    "not_updating": "Gradients arrive, but nothing changes in {}",
}

_IF_MEANT = (
    "If intended, freeze them with requires_grad_(False), or list them in the check's `exclude`."
)

FIXES = {
    "detach": f"Keep this tensor attached, and detach only what you log. {_IF_MEANT}",
    "copy": (
        "Build it from the tensors with torch.stack, torch.cat, .clone() or .to(), which keep the "
        "graph."
    ),
    "python": "Keep the value a tensor, and use torch operations on it up to the loss.",
    "integer": (
        "Keep it in floating point: give the loss logits or probabilities, not class ids. For a "
        "hard choice use F.gumbel_softmax(hard=True) or a straight-through estimator."
    ),
    "no_grad": f"Move this computation out of the block. {_IF_MEANT}",
    "function": (
        "Pass use_reentrant=False to torch.utils.checkpoint, or give the parameters to the "
        "Function as inputs."
    ),
    "create_graph": "Pass create_graph=True.",
    "unused": f"Use it in computing the loss, or delete it. {_IF_MEANT}",
    "discarded": f"Check that this result is assigned, returned and used in the loss. {_IF_MEANT}",
    "dropped": (
        "Look for a custom backward that returns None, backward(inputs=...), or code that sets "
        "`.grad` to None."
    ),
    "no_backward": "Return the loss from training_step, or call self.manual_backward(loss).",
    "unknown": (
        "Look for detach, .data, .item(), a cast to an integer, a no_grad block or a module that "
        f"is never called. check_gradient_flow on the uncompiled model gives the line. {_IF_MEANT}"
    ),
    "flat": (
        "Its slope is zero everywhere. Use a smooth surrogate, or a straight-through estimator: "
        "x + (f(x) - x).detach()."
    ),
    "dead": (
        "If an activation is dead or saturated, lower the learning rate, check the initialization "
        "and the inputs' scale, or use a leaky one. Otherwise look for a factor or mask that is "
        "always 0."
    ),
    "factor": "Look for a factor or a mask that is always 0 here.",
    "zeros": "Check its input.",
    "one_step": (
        "Check its input. A recurrent layer's hidden weights get zeros if each sequence has "
        "length 1, which a wrong batch_first can cause."
    ),
    "non_finite": (
        "Keep this operation's inputs in its domain: clamp or add an epsilon before log, sqrt, a "
        "norm or a division, and mask before the operation, not after. If values grew over "
        "several steps, lower the learning rate or clip the gradients."
    ),
    "bad_input": "Replace NaN and inf before they enter the model. Masking later is too late.",
    "bad_weights": "The cause is an earlier update or the initialization, and not this line.",
    "plain": "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList in its place.",
    "left_out": f"Add them to an optimizer in configure_optimizers. {_IF_MEANT}",
    "stale": "Replace layers before configure_optimizers runs, in __init__ or configure_model.",
    "zero_lr": f"Set a positive learning rate, and check the scheduler's factor. {_IF_MEANT}",
    "no_step": "Call optimizer.step() after backward, in training_step or optimizer_step.",
    "rounding": (
        "Raise the learning rate, keep the weights in float32 (precision='bf16-mixed', not "
        "'bf16-true'), and call zero_grad before backward, not after."
    ),
}

DDP_NOTE = (
    "it ends the run when a trainable parameter gets no gradient. Freeze these parameters, or use "
    "strategy='ddp_find_unused_parameters_true'."
)

_CASTS = frozenset({"long", "int", "short", "char", "byte", "bool", "to", "type", "type_as"})
_CUTS = {
    "detach": ("`detach`", "detach"),
    "detach_": ("`detach_`", "detach"),
    "data": ("`.data`", "detach"),
    "tensor": ("`torch.tensor(...)`", "copy"),
    "as_tensor": ("`torch.as_tensor(...)`", "copy"),
    "new_tensor": ("`new_tensor`", "copy"),
    "no_grad": ("a `no_grad` block", "no_grad"),
    "grad": ("`torch.autograd.grad`", "create_graph"),
    "Function": ("a reentrant checkpoint or a Function with no input that needs grad", "function"),
}


def cut_wording(operation: str) -> tuple[str, str]:
    """Return what to call an operation that cuts the graph, and the key of its fix."""
    if operation in _CUTS:
        return _CUTS[operation]
    if operation in LEAVES_TORCH:
        return f"`{operation if '(' in operation else f'.{operation}()'}`", "python"
    if operation in _CASTS:
        return f"a cast to an integer (`{operation}`)", "integer"
    return f"`{operation}`, whose result has no gradient,", "integer"


def listing(names: Iterable[str], most: int = 8) -> str:
    """List parameters by module.

    Example:
        >>> listing(["net.0.weight", "net.0.bias", "scale"])
        'net.0 (weight, bias), scale'
    """
    by_module: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        module, _, own = name.rpartition(".")
        by_module[module].append(own)
    parts = [f"{m} ({', '.join(own)})" if m else ", ".join(own) for m, own in by_module.items()]
    more = f" and {len(parts) - most} more modules" if len(parts) > most else ""
    return ", ".join(parts[:most]) + more
