"""What a step gives: named loss terms, each with the tensors that it was computed from."""

from typing import Any

from torch import Tensor

from lightning_ext._core import InputError
from lightning_ext.losses import LossTerms

ONLY = ""
"""The name of a module's single loss, which adds nothing to the logged keys."""

StepResult = dict[str, LossTerms]


class ScoredTerms(LossTerms):
    """Terms of the module's objective. Whatever an override derives from them has no ``source``.

    Attributes:
        source: ``(output, target, mask)``, which is what metrics need.
    """

    source: tuple[Tensor, Tensor, Tensor | None] | None = None


def scored(terms: LossTerms, output: Tensor, target: Tensor, mask: Tensor | None) -> ScoredTerms:
    """Return what ``objective_terms`` gave, together with its arguments."""
    _check_terms("objective_terms", terms)
    result = ScoredTerms(terms.total, terms.count)
    result.source = output, target, mask
    return result


def source_of(terms: LossTerms) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Return ``(output, target, mask)``, unless an override computed the terms in its own way."""
    return terms.source if isinstance(terms, ScoredTerms) else None


def as_result(terms: Any) -> StepResult:
    """Return what ``training_loss`` gave, by name."""
    _check_terms("training_loss", terms)
    return {ONLY: terms}


def _check_terms(method: str, terms: object) -> None:
    if not isinstance(terms, LossTerms):
        raise InputError(
            f"{method} returned a {type(terms).__name__}, but must return "
            "LossTerms(total, count), as self.loss.terms(output, target, mask) does."
        )
