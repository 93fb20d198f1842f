"""Run any elementwise loss so that masked elements reach neither its value nor any gradient.

Multiplying by the mask leaks, because ``0 * NaN`` is NaN. Selecting the result is not enough
either: the backward pass multiplies that zero by the loss's slope, which may be NaN too. So the
selection is made on both sides of the loss.

There are two ways to select. `torch.where` serves accelerators, compiled code and small tensors.
Its CPU kernel branches on each element, so large CPU tensors have their bits multiplied by the mask
as integers, which is vectorised and turns NaN into zero like any other value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ext._utils.errors import InputError
from lightning_ext.losses._checks import on_host, spread

Elementwise = Callable[[Tensor, Tensor], Tensor]

# Below this many elements, calling an autograd function written in Python costs more than it saves.
_BITWISE_FROM = 8192
_INTEGER_OF = {torch.float32: torch.int32, torch.float64: torch.int64}


class Formula(NamedTuple):
    """An elementwise loss.

    Attributes:
        fn: Each element of its result depends on the same element of its arguments alone.
        foreign: It is a user's. It may refuse zeros, or have parameters that a NaN slope would
            reach, so masked elements are replaced by copies of a counted one.
    """

    fn: Elementwise
    foreign: bool = False


def own_formula(fn: Elementwise, name: str, *, over_classes: bool = False) -> Formula:
    """Return a user's formula, which is refused by ``name`` if its result has the wrong shape."""

    def checked(input: Tensor, target: Tensor) -> Tensor:
        values = fn(input, target)
        expected = input.shape[:-1] if over_classes else target.shape
        if values.shape != expected:
            raise InputError(
                f"{name} returned shape {tuple(values.shape)}, but must return a loss for each "
                f"element, of shape {tuple(expected)}. Give torch's losses reduction='none'."
            )
        return values.to(input.dtype)

    return Formula(checked, True)


def apply_masked(formula: Formula, input: Tensor, target: Tensor, keep: Tensor | None) -> Tensor:
    """Return the loss where ``keep`` is true, and zero elsewhere.

    Args:
        formula: What to compute.
        input: ``float32`` or ``float64``. It may have more dimensions than the result, last.
        target: It may have those too.
        keep: Broadcasts against the result.
    """
    fn, foreign = formula
    if keep is None or input.numel() == 0:
        return fn(input, target)
    # Anomaly detection would report the NaN slopes that the bitwise way computes and then drops.
    if on_host(input) and input.numel() >= _BITWISE_FROM and not torch.is_anomaly_enabled():
        return _apply_bitwise(fn, input, target, keep, foreign)
    fills: tuple[Any, Any] = (0, 0)
    if foreign:
        fills = _stand_ins(input, target, keep, keep.flatten().to(torch.uint8).argmax())
    input = input.where(spread(keep, input), fills[0])
    target = target.where(spread(keep, target), fills[1])
    return fn(input, target).where(keep, 0)


def _stand_ins(input: Tensor, target: Tensor, keep: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input and target at ``keep``'s flat position ``first``, if that one counts."""
    first = first.reshape(1)
    found = keep.flatten()[first]

    def element(values: Tensor, otherwise: float) -> Tensor:
        listed = values.detach().reshape(-1, *values.shape[keep.ndim :])
        chosen = listed[first * (len(listed) // keep.numel())].squeeze(0)
        return chosen.where(found.squeeze(0), values.new_full((), otherwise))

    # With nothing to copy, 0.5 against 1 is inside the domain of the usual losses.
    return element(input, 0.5), element(target, 1)


def _apply_bitwise(
    fn: Elementwise, input: Tensor, target: Tensor, keep: Tensor, foreign: bool
) -> Tensor:
    bits = keep.to(_INTEGER_OF[input.dtype])
    input_fill = target_fill = None
    if foreign:
        first = torch.tensor(keep.numpy().argmax())  # NumPy stops at the first, torch does not
        input_fill, target_fill = _stand_ins(input, target, keep, first)
    input = _enter(input, spread(bits, input), input_fill)
    if target.dtype == input.dtype:
        target = _enter(target, spread(bits, target), target_fill)
    else:
        target = target.where(spread(keep, target), 0 if target_fill is None else target_fill)
    return _clear(fn(input, target), bits, lazily=not foreign)


def _enter(values: Tensor, bits: Tensor, fill: Tensor | None) -> Tensor:
    entered: Tensor = _Enter.apply(values, bits, fill)  # type: ignore[no-untyped-call]
    return entered


def _clear(values: Tensor, bits: Tensor, *, lazily: bool = False) -> Tensor:
    cleared: Tensor = _Clear.apply(values, bits, lazily)  # type: ignore[no-untyped-call]
    return cleared


class _Enter(torch.autograd.Function):
    """Clear masked elements' gradients. Their values become ``fill``, or stay if there is none."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, bits: Tensor, fill: Tensor | None) -> Tensor:
        ctx.bits, ctx.filled = bits, fill is not None
        if fill is None:
            return values.view_as(values)
        fill = fill.view(bits.dtype)
        return (values.view(bits.dtype) ^ fill).mul_(bits).bitwise_xor_(fill).view(values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _clear(gradient, ctx.bits), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _clear(tangent, ctx.bits) if ctx.filled else tangent.view_as(tangent)


class _Clear(torch.autograd.Function):
    """Zero masked elements. It is linear and its own derivative, so it has them to any order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, bits: Tensor, lazily: bool) -> Tensor:
        ctx.bits, ctx.lazily = bits, lazily
        # Writing into a view of the result, and not returning a view, lets callers change it.
        cleared = torch.empty_like(values)
        torch.mul(values.view(bits.dtype), bits, out=cleared.view(bits.dtype))
        return cleared

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A first derivative can skip this pass if every way on leads through `_Enter`.
        if ctx.lazily and not torch.is_grad_enabled():
            return gradient, None, None
        return _clear(gradient, ctx.bits), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _clear(tangent, ctx.bits)
