"""The base of the checks, their findings, and what becomes of one."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from lightning.pytorch import Trainer

from lightning_ext._utils.errors import check_choice
from lightning_ext.callbacks._tracing._inventory import Site, quoted_line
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
    "wrong_targets",
    "padding_in_loss",
    "split_overlap",
    "split_scale",
    "split_labels",
    "random_validation",
    "unscaled_input",
    "sorted_rows",
    "repeated_rows",
    "same_order",
    "same_on_ranks",
    "same_in_workers",
    "changing_rows",
    "sees_other_rows",
    "sees_padding",
    "sees_target",
    "sees_future",
    "wrong_shift",
    "eval_in_training",
    "training_in_eval",
    "frozen_changes",
    "weights_reset",
    "stale_copy",
    "wrong_schedule",
    "repeated_draws",
    "metric_not_reset",
]

OnFinding = Literal["warn", "raise", "stop"]


@dataclass(frozen=True)
class Finding:
    """One reason why a model does not learn, or learns the wrong thing.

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


def worded_finding(
    kind: Kind,
    headline: str,
    evidence: str | None,
    fix: str,
    site: Site | None = None,
    parameters: Iterable[str] = (),
) -> Finding:
    """Return a finding whose message has the usual parts."""
    lines = [f"{headline}.", *([f"  Evidence: {evidence}."] if evidence else [])]
    message = "\n".join([*lines, *quoted_line(site), f"  Fix: {fix}"])
    if site is None:
        return Finding(kind, list(parameters), message)
    file, line = (None, None) if site.is_ours else (site.file, site.line)
    return Finding(kind, list(parameters), message, site.module, file, line, site.operation)


class CheckWarning(UserWarning):
    """The warning for a finding of `DataCheck`, `LeakCheck` or `LoopCheck`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", CheckWarning)  # it still goes to the loggers
    """


class FindingsError(RequestedError):
    """Raised on every rank by a check with ``on_finding="raise"``.

    Args:
        findings: What was found. It is kept as the attribute ``findings``.

    Example:
        >>> FindingsError([]).findings
        []
    """

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)  # as the only argument, so that the error can be pickled

    def __str__(self) -> str:
        return "\n\n".join(finding.message for finding in self.findings)


class Check(Watcher):
    """Keeps findings, logs them, and warns, raises or stops."""

    _name: ClassVar[str]
    _key: ClassVar[str]
    _warning: ClassVar[type[Warning]] = CheckWarning
    _error: ClassVar[type[FindingsError]] = FindingsError
    _may_be_meant: ClassVar[tuple[Kind, ...]] = ()  # whose messages say how to silence them

    def __init__(self, on_finding: OnFinding, ignore: Sequence[str] = ()) -> None:
        check_choice("on_finding", on_finding, ("warn", "raise", "stop"))
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        for kind in self.ignore:
            check_choice("A kind in ignore", kind, self._may_be_meant)
        self.on_finding = on_finding
        self.findings: list[Finding] = []

    def _act(
        self, trainer: Trainer, findings: list[Finding], step: int, *, warned: bool = False
    ) -> None:
        """Every rank comes here with the same findings."""
        if not (findings := [self._with_hint(f) for f in findings if f.kind not in self.ignore]):
            return
        self._record(trainer, findings, step)
        if self.on_finding != "warn":
            self._agree(trainer)
        if self.on_finding == "raise":
            raise self._error(findings)
        if self.on_finding == "stop":
            trainer.should_stop = True
        if trainer.is_global_zero and not warned:
            self._warn(findings)

    def _with_hint(self, finding: Finding) -> Finding:
        if finding.kind not in self._may_be_meant:
            return finding
        hint = f'\n  If it is meant: {self._name}(ignore=["{finding.kind}"]).'
        return replace(finding, message=finding.message + hint)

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
