"""A module's losses by name, the terms that a step gives, and how their means add up."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ext._compat.torch import leaves_of, registries
from lightning_ext._utils.errors import InputError, check_choice
from lightning_ext.losses import LossTerms, MaskedLossBase, at_least_float32

ONLY = ""
"""The name of a module's single loss, which adds nothing to the logged keys."""

StepResult = dict[str, LossTerms]
"""A name is absent if the batch has nothing for that loss."""

Terms = LossTerms | Mapping[str, LossTerms]
Source = tuple[Any, Any, Any]

Losses = MaskedLossBase | dict[str, MaskedLossBase]
LossWeight = float | Literal["learned"] | dict[int, float] | Tensor | Callable[..., Any]


class ScoredTerms(LossTerms):
    """Terms of the module's objective. Whatever an override derives from them has no ``source``.

    Attributes:
        source: ``(output, target, mask)``, which is what metrics need.
        origin: The masked loss that gave these terms and what it was given, if they are its own.
    """

    source: Source | None = None
    origin: tuple[MaskedLossBase, Source] | None = None


def terms_of(loss: MaskedLossBase, output: Any, target: Any, mask: Any) -> LossTerms:
    """Return a loss's terms, with their ``origin``."""
    terms = loss.terms(output, target, mask)
    _check_terms("The loss's terms", terms)
    result = ScoredTerms(terms.total, terms.count)
    result.origin = loss, (output, target, mask)
    return result


def num_elements(terms: LossTerms) -> Tensor:
    """Return how many elements the terms are over: a loss's count may be of weights or of rows."""
    if not isinstance(terms, ScoredTerms) or terms.origin is None:
        return terms.count
    loss, given = terms.origin
    is_count = loss.reduction == "mean" and not terms.count.is_floating_point()
    return terms.count if is_count or given[1] is None else loss.counted(*given).sum()


def scored(terms: Terms, output: Any, target: Any, mask: Any) -> Terms:
    """Return what ``objective_terms`` gave, together with its arguments."""
    if isinstance(terms, Mapping):
        named: dict[str, Any] = {
            name: scored(own, *(part_of(whole, name) for whole in (output, target, mask)))
            for name, own in terms.items()
        }
        return named
    _check_terms("objective_terms", terms)
    result = ScoredTerms(terms.total, terms.count)
    result.source, result.origin = (output, target, mask), getattr(terms, "origin", None)
    return result


def part_of(whole: Any, name: str) -> Any:
    """Return a loss's own output, target or mask. One that is not a dictionary serves them all."""
    return whole.get(name) if isinstance(whole, Mapping) and name != ONLY else whole


def source_of(terms: object) -> Source | None:
    """Return ``(output, target, mask)``, unless an override computed the terms in its own way."""
    return terms.source if isinstance(terms, ScoredTerms) else None


def as_result(terms: Terms, names: Sequence[str]) -> StepResult:
    """Return what ``training_loss`` or ``objective_terms`` gave, by the names of the losses."""
    result = dict(terms) if isinstance(terms, Mapping) else {ONLY: terms}
    for own in result.values():
        _check_terms("training_loss", own)
    if not result or not result.keys() <= set(names):
        gave = f"terms named {list(result)}" if isinstance(terms, Mapping) else "one LossTerms"
        has = "one loss" if ONLY in names else f"the losses {list(names)}"
        raise InputError(
            f"The step gave {gave}, but the module has {has}. Several are named by a dictionary "
            "for loss or, with no loss, for loss_weights."
        )
    return result


def _check_terms(method: str, terms: object) -> None:
    if not isinstance(terms, LossTerms):
        raise InputError(
            f"{method} returned a {type(terms).__name__}, but must return "
            "LossTerms(total, count), as self.loss.terms(output, target, mask) does."
        )


class Weight(NamedTuple):
    """A loss adds ``factor * mean + offset`` to the objective."""

    factor: Tensor | float
    offset: Tensor | float = 0.0


class NamedLosses(nn.ModuleDict):
    """Also takes names such as ``"type"``, which torch's own refuses for being attributes."""

    def __setitem__(self, key: str, module: nn.Module) -> None:
        registries(self)[0][key] = module


def losses_in(loss: Any) -> list[Any]:
    """Return those in a module's ``loss`` argument."""
    if isinstance(loss, Mapping | nn.ModuleDict):
        return list(loss.values())
    return [] if loss is None else [loss]


def loss_names(loss: Any, weights: Mapping[str, LossWeight] | None) -> tuple[str, ...]:
    """Check a module's ``loss`` and ``loss_weights``, and return the names of its losses."""
    is_named = isinstance(loss, Mapping | nn.ModuleDict)
    for one in losses_in(loss):
        _check_loss(one)
    if weights is not None and not (isinstance(weights, Mapping) and (is_named or loss is None)):
        raise InputError("loss_weights must be a dictionary, and needs a dictionary of losses.")
    if not is_named and not weights:
        return (ONLY,)
    names = tuple(loss if is_named else weights or ())
    if not names or not all(isinstance(n, str) and n and not {".", "/"} & set(n) for n in names):
        raise InputError(
            f"The losses are named {list(names)}, but need one name or more, each a string "
            "without a dot or a slash."
        )
    check_names("loss_weights", weights or {}, names)
    return names


def check_names(what: str, named: Mapping[str, Any], names: Sequence[str]) -> None:
    """Refuse a name that is no loss's, which would otherwise be passed over in silence."""
    if unknown := [name for name in named if name not in names]:
        raise InputError(f"{what} names {unknown[0]!r}, but the losses are {', '.join(names)}.")


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, MaskedLossBase):
        raise InputError(
            f"loss is {loss!r}, but must be a masked loss, such as MaskedMSELoss(), or "
            "MaskedLoss(fn) around an elementwise loss of your own."
        )
    check_choice("The loss's reduction", loss.reduction, ("mean", "sample_mean"))


def named_terms(losses: Any, output: Any, target: Any, mask: Any) -> dict[str, LossTerms]:
    """Return each loss's terms. One without a target in this batch counts nothing."""
    names = list(losses)
    if isinstance(mask, Mapping):
        check_names("The batch's mask", mask, names)
    if isinstance(target, Mapping) and target and target.keys().isdisjoint(names):
        check_names("The batch's target", target, names)
    result = {}
    for name, loss in losses.items():
        own_output, own_target = part_of(output, name), part_of(target, name)
        if own_output is None and own_target is not None:
            raise InputError(
                f"The batch has a target for {name!r}, but forward gave {list(output)} only."
            )
        if own_target is not None:
            result[name] = terms_of(loss, own_output, own_target, part_of(mask, name))
        elif own_output is not None:  # a zero on its graph, since DDP refuses unused parameters
            nothing = leaves_of(own_output)[0].flatten()[:0]
            result[name] = LossTerms(nothing.sum(dtype=at_least_float32(nothing.dtype)), 0)  # type: ignore[arg-type]
    return result


def add_weights(
    module: nn.Module, names: Sequence[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Register the weights that are learned with the module, and return all of them by name."""
    weights = {name: given.get(name, 1.0) for name in names}
    for name, weight in weights.items():
        if isinstance(weight, nn.Parameter):
            module.register_parameter(f"loss_weight_{name}", weight)
        elif isinstance(weight, str) and weight == "learned":
            module.register_parameter(f"loss_log_variance_{name}", nn.Parameter(torch.zeros(1)))
        if not callable(weight):
            _weight_at(module, name, weight, 0)  # to refuse a bad one now
    return weights


def changed_weights(now: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers that a hook has put in place of the constructor's weights."""
    numbers = {name: weight for name, weight in now.items() if _is_weight(weight)}
    return {name: float(w) for name, w in numbers.items() if w is not first.get(name)}


def weights_at(module: Any, names: Sequence[str], step: int) -> list[Weight]:
    """Return the weights of a module's losses at an optimizer step."""
    if names == (ONLY,):
        return [Weight(1.0)]
    check_names("loss_weights", module.loss_weights, names)
    return [_weight_at(module, name, module.loss_weights.get(name, 1.0), step) for name in names]


def _weight_at(module: nn.Module, name: str, weight: Any, step: int) -> Weight:
    if isinstance(weight, str) and hasattr(module, f"loss_log_variance_{name}"):
        # Kendall, Gal and Cipolla's uncertainty weighting. The offset keeps the factor from zero.
        log_variance = module.get_parameter(f"loss_log_variance_{name}").reshape(())
        return Weight(torch.exp(-log_variance), log_variance)
    factor = weight(step) if callable(weight) else weight
    if isinstance(weight, Mapping) and weight and all(map(_is_weight, [*weight, *weight.values()])):
        factor = np.interp(step, sorted(weight), [weight[known] for known in sorted(weight)])
    if isinstance(factor, Tensor) and factor.numel() == 1:
        return Weight(factor.reshape(()))
    if not _is_weight(factor):
        raise InputError(
            f"The weight of {name!r} is {factor!r}, but must be a number that is at least 0, "
            "'learned', a dictionary from steps to such numbers, or a function of the step."
        )
    return Weight(float(factor))


def _is_weight(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def batch_objective(
    result: Mapping[str, LossTerms],
    names: Sequence[str],
    weights: Sequence[Weight],
    penalty: Tensor | None,
) -> Tensor:
    """Return the objective of one batch on its own, whatever window and ranks it belongs to."""
    weight_of = dict(zip(names, weights, strict=True))
    first, *others = (
        weight_of[n].factor * t.mean() + weight_of[n].offset for n, t in result.items()
    )
    return sum(others if penalty is None else [*others, penalty], first)


@torch.no_grad()
def objective_value(sums: Tensor, weights: Sequence[Weight]) -> Tensor:
    """Return the weighted sum of the means of ``[losses, (total, count)]``.

    A loss for which nothing counted is left out. If that is all of them, the result is NaN.
    """
    means, counted = sums[:, 0] / sums[:, 1], sums[:, 1] > 0

    def beside(value: Tensor | float) -> Tensor | float:
        return value.to(means.device) if isinstance(value, Tensor) else value

    parts = [
        mean * beside(w.factor) + beside(w.offset) for mean, w in zip(means, weights, strict=True)
    ]
    return torch.stack(parts).where(counted, 0).sum().where(counted.any(), torch.nan)
