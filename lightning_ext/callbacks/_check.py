"""The base of the checks, their findings, and what becomes of one."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from lightning.pytorch import Trainer

from lightning_ext._utils.errors import check_choice
from lightning_ext.callbacks._watcher import RequestedError, Watcher
from lightning_ext.writers import write_finding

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
    "unbounded_loss",
]

OnFinding = Literal["warn", "raise", "stop"]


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


class FindingsError(RequestedError):
    """Raised on every rank when ``on_finding="raise"``. ``findings`` holds the reasons."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)  # as the only argument, so that the error can be pickled

    def __str__(self) -> str:
        return "\n\n".join(finding.message for finding in self.findings)


class Check(Watcher):
    """Keeps findings, logs them, and warns, raises or stops."""

    _name: ClassVar[str]
    _key: ClassVar[str]
    _warning: ClassVar[type[Warning]]
    _error: ClassVar[type[FindingsError]]

    def __init__(self, on_finding: OnFinding) -> None:
        check_choice("on_finding", on_finding, ("warn", "raise", "stop"))
        self.on_finding = on_finding
        self.findings: list[Finding] = []

    def _act(
        self, trainer: Trainer, findings: list[Finding], step: int, *, warned: bool = False
    ) -> None:
        """Every rank comes here with the same findings."""
        if not findings:
            return
        self._record(trainer, findings, step)
        if self.on_finding == "raise":
            raise self._error(findings)
        if trainer.is_global_zero and not warned:
            self._warn(findings)
        if self.on_finding == "stop":
            trainer.should_stop = True

    def _record(self, trainer: Trainer, findings: list[Finding], step: int) -> None:
        self.findings += findings
        for finding in findings:
            fields = {name: value for name, value in vars(finding).items() if name != "message"}
            write_finding(trainer, self._key, finding.message, step, **fields)

    def _warn(self, findings: list[Finding]) -> None:
        for finding in findings:
            warnings.warn(f"{self._name}: {finding}", self._warning, stacklevel=2)

    def _withdraw(self, trainer: Trainer, finding: Finding, step: int, reason: str) -> None:
        self.findings.remove(finding)
        text = f"Withdrawn, because {reason}:\n{finding}"
        write_finding(trainer, self._key, text, step, withdraws=finding.message)
        if trainer.is_global_zero:
            headline = finding.message.partition("\n")[0]
            warnings.warn(
                f"{self._name} withdraws a finding, because {reason}: {headline}", stacklevel=2
            )
