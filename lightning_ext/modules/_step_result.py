"""What a step gives: named loss terms, each with the tensors that it was computed from."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.losses import LossTerms

ONLY = ""
"""The name of a module's single loss, which adds nothing to the logged keys."""

StepResult = dict[str, LossTerms]
"""A name is absent if the batch has nothing for that loss."""

Terms = LossTerms | Mapping[str, LossTerms]
Source = tuple[Any, Any, Any]


class ScoredTerms(LossTerms):
    """Terms of the module's objective. Whatever an override derives from them has no ``source``.

    Attributes:
        source: ``(output, target, mask)``, which is what metrics need.
    """

    source: Source | None = None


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
    result.source = output, target, mask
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
