"""The same check for a unit test: a module and a batch in, findings out."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_ext._core import (
    check_count,
)
from lightning_ext._diagnosis import FEW_STEPS, Finding
from lightning_ext._lightning import LambdaCallback
from lightning_ext.callbacks._shared._trial import LossFunction, fit_copy
from lightning_ext.callbacks.gradient_flow._callback import GradientFlowCheck


def check_gradient_flow(
    module: nn.Module,
    batch: Any,
    *,
    loss_fn: LossFunction | None = None,
    steps: int = 8,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
) -> list[Finding]:
    """Train a copy of ``module`` briefly on one batch, and return what keeps it from learning.

    The module, the batch and the random state do not change, and nothing is logged.

    Args:
        module: A LightningModule, with its own ``training_step`` and optimizers, or any
            ``nn.Module`` together with ``loss_fn``.
        batch: What ``training_step`` or ``loss_fn`` takes. It should use every branch of the model.
        loss_fn: ``loss_fn(module, batch)`` returns the loss, which Adam then trains on.
        steps: At least 5, since a zero-initialized layer hides gradients at first.
        include: Shell-style patterns for the parameters, or modules, to report on. All by default.
        exclude: Patterns for those that are not meant to train.

    Example:
        >>> import torch
        >>> def loss_fn(model, x):
        ...     return model[1](model[0](x).detach()).square().mean()
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        >>> [finding] = check_gradient_flow(model, torch.ones(4, 2), loss_fn=loss_fn)
        >>> finding.kind, finding.parameters, finding.operation
        ('no_gradient', ['0.weight', '0.bias'], 'detach')
    """
    steps = check_count("steps", steps, minimum=FEW_STEPS)
    check = GradientFlowCheck(first_n_steps=steps, include=include, exclude=exclude)
    losses: list[bool] = []
    notes = LambdaCallback(
        on_before_backward=lambda *hook: losses.append(bool((hook[2].abs() > 0).any()))
    )
    try:
        fit_copy(module, batch, loss_fn, steps, [check, notes])
    except RuntimeError as error:
        if not (check.findings and "does not require grad" in str(error)):
            raise
    if not check.findings and not any(losses):
        warnings.warn(
            "check_gradient_flow had nothing to check: the loss was zero, NaN or missing on every "
            "step. Pass a batch with unmasked targets.",
            stacklevel=2,
        )
    return check.findings
