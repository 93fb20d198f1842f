"""What the checks share: what becomes of a finding."""

import warnings
from typing import ClassVar, Literal

from lightning.pytorch import Trainer

from lightning_ext._core import check_choice, logged_keys
from lightning_ext._diagnosis import Finding, FindingsError
from lightning_ext._lightning import Callback
from lightning_ext.writers import writer_for

OnFinding = Literal["warn", "raise", "stop"]


class Check(Callback):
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
            writer_for(trainer).text(self._key, finding.message, step=step)

    def _warn(self, findings: list[Finding]) -> None:
        for finding in findings:
            warnings.warn(f"{self._name}: {finding}", self._warning, stacklevel=2)

    def _withdraw(self, trainer: Trainer, finding: Finding, step: int, reason: str) -> None:
        self.findings.remove(finding)
        text = f"{logged_keys.WITHDRAWN}, because {reason}:\n{finding}"
        writer_for(trainer).text(self._key, text, step=step)
        if trainer.is_global_zero:
            headline = finding.message.partition("\n")[0]
            warnings.warn(
                f"{self._name} withdraws a finding, because {reason}: {headline}", stacklevel=2
            )
