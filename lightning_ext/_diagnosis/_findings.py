"""What the checks hand to their user."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "no_gradient",
    "zero_gradient",
    "non_finite_gradient",
    "not_in_optimizer",
    "not_in_model",
    "unregistered_layer",
    "not_updating",
    "wrong_loss_input",
    "wrong_softmax",
    "broadcast",
    "idle_term",
    "gradients_not_cleared",
    "layer_made_anew",
    "non_finite_loss",
    "stalled_loss",
    "rising_loss",
]


@dataclass(frozen=True)
class Finding:
    """One reason why a model, or some of its parameters, does not learn.

    Attributes:
        kind: What is wrong.
        parameters: The parameters affected, named as ``named_parameters`` names them.
        message: The parameters, the evidence and the usual fix, for a person to read.
        module: The module where it goes wrong, if known. ``""`` is the LightningModule itself.
        file: The file of the line to blame, if one is.
        line: That line's number.
        operation: The operation on that line, such as ``"detach"`` or ``"no_grad"``.
    """

    kind: Kind
    parameters: list[str]
    message: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    operation: str | None = None

    def __str__(self) -> str:
        return self.message


class GradientFlowWarning(UserWarning):
    """The category of the warning for a finding of ``GradientFlowCheck``."""


class LossCheckWarning(UserWarning):
    """The same for ``LossCheck``."""


class FindingsError(RuntimeError):
    """Raised on every rank when ``on_finding="raise"``. ``findings`` holds the reasons."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)  # as the only argument, so that the error can be pickled

    def __str__(self) -> str:
        return "\n\n".join(finding.message for finding in self.findings)


class GradientFlowError(FindingsError):
    """Raised by ``GradientFlowCheck``. ``findings`` holds the reasons."""


class LossCheckError(FindingsError):
    """Raised by ``LossCheck``. ``findings`` holds the reasons."""
