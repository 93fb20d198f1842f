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
        kind: The kind of problem, such as ``"no_gradient"`` or ``"broadcast"``.
        parameters: The parameters affected, named as ``named_parameters`` names them.
        message: The parameters, the evidence and the usual fix, for a person to read.
        module: The module where it goes wrong, if known. ``""`` is the LightningModule itself.
        file: The file of the responsible line, if known.
        line: That line's number.
        operation: The operation on that line, such as ``"detach"`` or ``"no_grad"``.

    Example:
        >>> import torch
        >>> from lightning_ext import check_gradient_flow
        >>> def loss_fn(model, x):
        ...     return (model(x).round() - 0.5).square().mean()
        >>> layer, x = torch.nn.Linear(2, 1), 9 * torch.randn(8, 2)
        >>> [finding] = check_gradient_flow(layer, x, loss_fn=loss_fn)
        >>> finding.kind, finding.operation
        ('zero_gradient', 'round')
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
    """The warning for a finding of `GradientFlowCheck`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", GradientFlowWarning)  # it still goes to the loggers
    """


class LossCheckWarning(UserWarning):
    """The warning for a finding of `LossCheck`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", LossCheckWarning)  # it still goes to the loggers
    """


class FindingsError(RuntimeError):
    """Raised on every rank when ``on_finding="raise"``. ``findings`` holds the reasons."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)  # as the only argument, so that the error can be pickled

    def __str__(self) -> str:
        return "\n\n".join(finding.message for finding in self.findings)


class GradientFlowError(FindingsError):
    """Raised by ``GradientFlowCheck(on_finding="raise")``.

    Args:
        findings: What was found. It is kept as the attribute ``findings``.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_ext import GradientFlowCheck
        >>> def fit(model, loader):
        ...     try:
        ...         Trainer(callbacks=[GradientFlowCheck("raise")]).fit(model, loader)
        ...     except GradientFlowError as error:
        ...         print(error.findings[0].line)
    """


class LossCheckError(FindingsError):
    """Raised by ``LossCheck(on_finding="raise")``.

    Args:
        findings: What was found. It is kept as the attribute ``findings``.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_ext import LossCheck
        >>> def fit(model, loader):
        ...     try:
        ...         Trainer(callbacks=[LossCheck("raise")]).fit(model, loader)
        ...     except LossCheckError as error:
        ...         print(error.findings[0].line)
    """
