"""When to look at a step, what to do with what is found, and the same check as a function."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._compat.hooks import was_skipped
from lightning_ext._compat.lightning import (
    closes_window,
    current_step,
    engine_scale,
    fires,
    forbids_unused_parameters,
    hides_gradients,
    loss_scale,
    swaps_parameters,
    why_untraceable,
    zero_optimizer,
)
from lightning_ext._compat.namespaces import LambdaCallback
from lightning_ext._compat.sharding import flat_shards, plain_name
from lightning_ext._utils import keys
from lightning_ext._utils.errors import check_choice, check_count
from lightning_ext.callbacks._check import Check, Finding, FindingsError, OnFinding
from lightning_ext.callbacks._selection import NameFilter
from lightning_ext.callbacks._tracing._inventory import Inventory, owner, owners, take_inventory
from lightning_ext.callbacks._tracing._rerun import LossFunction, fit_copy
from lightning_ext.callbacks.gradient_flow import _picture
from lightning_ext.callbacks.gradient_flow._judge import Judge
from lightning_ext.callbacks.gradient_flow._messages import no_gradient, unused_under_ddp
from lightning_ext.callbacks.gradient_flow._observer import (
    Observer,
    Rates,
    StepReport,
    learning_rates,
    merge,
)
from lightning_ext.callbacks.gradient_flow._rules import FEW_STEPS, averages
from lightning_ext.writers import is_placeholder, writer_for

_IS_TRAINABLE = attrgetter("requires_grad")


class GradientFlowWarning(UserWarning):
    """The warning for a finding of `GradientFlowCheck`.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("ignore", GradientFlowWarning)  # it still goes to the loggers
    """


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


class CheckedFit:
    """One fit's judge, and the observer of the step that is being checked, if one is.

    Attributes:
        step: The step that is running.
        profiles: The first and the latest gradient sizes by layer.
        drawn_at: The step of the last picture.
    """

    def __init__(
        self, trainer: Trainer, wanted: NameFilter, patience: int, may_trace: bool
    ) -> None:
        self._trainer = trainer
        self._model = model = trainer.lightning_module
        self._wanted = wanted
        self._untraceable = why_untraceable(trainer) if may_trace else "trace='never'"
        self._first_rates: Rates = {}
        self._trainable_sets: set[int] = set()
        self._synchronised = {name for name, p in model.named_parameters() if p.requires_grad}
        self.judge = Judge(
            self._watches, patience, not model.automatic_optimization, self._untraceable
        )
        self.observer: Observer | None = None
        self.first_step = self.step = self.drawn_at = -1
        self.profiles: list[_picture.Profile] = []
        # Taken now, since gathered copies can stay in the shards' place once the model has run.
        self._shards: Inventory | None = None
        if swaps_parameters(trainer):
            self._shards = _unwrapped(take_inventory(model))
        self.list_parameters()
        self._flat = flat_shards(trainer)
        names = [
            plain_name(name) for name, _ in (*model.named_parameters(), *model.named_modules())
        ]
        wanted.warn_unmatched("GradientFlowCheck", names)

    def start(self) -> None:
        """Note the first step, which a resumed fit knows only when training starts."""
        self.first_step = current_step(self._trainer)
        self.step = self.drawn_at = self.first_step - 1
        self._first_rates = learning_rates(self._trainer.optimizers)
        if self._shards is None:  # a rank's share of the weights would give it an answer of its own
            with suppress(torch.OutOfMemoryError):  # which the first step warns of
                self.judge.averages = averages(take_inventory(self._model))

    def list_parameters(self) -> None:
        """Walk the model for new parameters, which is too slow to do on every step."""
        named = self._shards.parameters if self._shards else dict(self._model.named_parameters())
        self._names, self._parameters = hash(tuple(named)), list(named.values())
        self._flags: list[bool] = []

    def trainable_set_is_new(self) -> bool:
        """Say whether this set was never checked. Two sets that take turns are new only once."""
        flags = list(map(_IS_TRAINABLE, self._parameters))
        if flags == self._flags:
            return False
        self._flags = flags
        if (key := hash((self._names, *flags))) in self._trainable_sets:
            return False
        self._trainable_sets.add(key)
        self.judge.start_afresh()
        return True

    def observe(self, *, traced: bool) -> None:
        """Check the step that is starting."""
        traced = (traced or self.judge.wants_trace) and self._untraceable is None
        self.observer = self._new_observer(traced)

    def local_report(self) -> StepReport:
        """Finish the checked step, or else read the gradients that the last step left."""
        observer = self.observer or self._new_observer(traced=False)
        self.observer = None
        return observer.report(self.step, self._trainer.current_epoch, self._first_rates)

    def keep_profile(self, report: StepReport) -> None:
        overflowed = report.scale and not all(r.is_finite for r in report.readings.values())
        if report.readings and not report.is_empty and not overflowed:
            self.profiles[1:] = [_picture.profile(report)]

    def unused_under_ddp(self, report: StepReport) -> list[Finding]:
        """Name the parameters for which DDP is about to raise, exempt or not."""
        if report.loss is None or not forbids_unused_parameters(self._trainer):
            return []
        return self._unused(report)

    def explain(self, exception: BaseException) -> list[Finding]:
        """Add the parameters and the line to the two errors of torch that lack them."""
        if not isinstance(exception, RuntimeError):
            return []
        if "does not require grad" in str(exception):
            report = self.local_report()
            held = {n: r for n, r in report.readings.items() if r.group and self._watches(n)}
            causes = {name: reading.cause for name, reading in held.items() if not reading.stray}
            cut = {n: c for n, c in causes.items() if c and c.how in ("cut", "escaped")}
            return no_gradient(cut or causes, held, "", self._why_no_line)
        if forbids_unused_parameters(self._trainer) and "unused" in str(exception):
            self.observer = None  # the error comes a step late, before gradients are cleared
            report = self.local_report()
            readings = {name: replace(r, cause=None) for name, r in report.readings.items()}
            return self._unused(replace(report, readings=readings))
        return []

    @property
    def _why_no_line(self) -> str:
        return self._untraceable or "this step was not traced"

    def _new_observer(self, traced: bool) -> Observer:
        inventory = self._shards or take_inventory(self._model)
        return Observer(
            self._model,
            inventory,
            self._trainer.optimizers,
            traced,
            is_sharded=bool(self._shards),
            flat=self._flat,
        )

    def _unused(self, report: StepReport) -> list[Finding]:
        readings = {n: r for n, r in report.readings.items() if n in self._synchronised}
        return unused_under_ddp(readings, self._why_no_line)

    def _watches(self, name: str) -> bool:
        return self._wanted(*owners(name))


class GradientFlowCheck(Check):
    """Finds parameters that are not being trained, and the line that is responsible.

    It checks the first steps of a fit, then periodically, and again whenever other parameters
    become trainable. After a suspicious step it checks every step until it is sure. It never
    changes the training.

    It reports NaN, a layer in a plain list, and an unused parameter that DDP will reject at once. A
    break in the graph needs 5 steps in a row, or ``patience`` under manual optimization. A zero
    gradient from the loss needs five times ``patience``. These are taken as meant:

    - frozen or tied weights, a padding row, a bias that a norm cancels, and zero gradients behind a
      zero-initialized layer, as in LoRA;
    - warm-up and decay, skipped steps, masked batches and a ``GradScaler``'s overflows;
    - a teacher network, an average that has not started, a cleared gradient, and a term times 0;
    - an expert that has not been chosen yet, a branch behind an ``if`` or in a ``ModuleDict``, a
      head whose task is rare, and a library's unused parts, such as BERT's pooler;
    - vanishing and exploding gradients, which its chart shows.

    A checked step costs a few reductions for each parameter, a sync for each dtype, and under 64
    MiB. A trace observes the real step, so nothing runs twice, but a function that is compiled on
    its own is compiled once more. A NaN between two checks has reached the weights by then:
    `StepGuard` catches it in time. In a compiled or sharded model, a teacher that is in an
    optimizer is reported, and a break that starts late is not. Under ``ddp_spawn``, ``findings``
    stays empty in the main process. A resumed fit checks its first steps again.

    Args:
        on_finding: Each finding is a warning, and text in the loggers. ``"raise"`` raises
            `GradientFlowError` instead of warning, and ``"stop"`` warns and ends the fit.
        first_n_steps: How many steps to check and trace at the start of a fit.
        every_n_steps: The interval of the later checks, or ``None`` for none.
        patience: How many consecutive steps a symptom must last if it could be harmless, as with
            a branch that is rarely taken. A proven problem is reported sooner.
        include: Shell-style patterns for the parameters, or modules, to report on. All by default.
        exclude: Patterns for those that are not meant to train.
        trace: Tracing records every operation of a step, which gives findings their line.
            ``"auto"`` traces the first steps and suspicious ones, ``"always"`` every checked step,
            and ``"never"`` none.
        picture_every_n_steps: The least number of steps between two gradient flow charts. One is
            also drawn when the fit ends. ``None`` draws none.

    Attributes:
        findings: The latest fit's findings so far. They are the same on every rank.

    Example:
        >>> check = GradientFlowCheck(on_finding="raise", exclude=["unused_head"])
        >>> trainer = Trainer(callbacks=[check])
    """

    _name, _key = "GradientFlowCheck", keys.FLOW_FINDINGS
    _warning, _error = GradientFlowWarning, GradientFlowError

    def __init__(
        self,
        on_finding: OnFinding = "warn",
        *,
        first_n_steps: int = 3,
        every_n_steps: int | None = 200,
        patience: int = 20,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        trace: Literal["auto", "always", "never"] = "auto",
        picture_every_n_steps: int | None = 5000,
    ) -> None:
        super().__init__(on_finding)
        check_choice("trace", trace, ("auto", "always", "never"))
        first_n_steps = check_count("first_n_steps", first_n_steps)
        patience = check_count("patience", patience)
        if every_n_steps is not None:
            every_n_steps = check_count("every_n_steps", every_n_steps)
        if picture_every_n_steps is not None:
            picture_every_n_steps = check_count("picture_every_n_steps", picture_every_n_steps)
        self.first_n_steps = first_n_steps
        self.every_n_steps = every_n_steps
        self.patience = patience
        self.trace = trace
        self.picture_every_n_steps = picture_every_n_steps
        self._filter = NameFilter(include, exclude)
        self._run: CheckedFit | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running fit, which holds hooks and autograd's nodes."""
        return vars(self) | {"_run": None}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.findings, self._run = [], None
        if hides_gradients(trainer):
            rank_zero_warn(
                f"GradientFlowCheck is off: {type(trainer.strategy).__name__} does not leave "
                "gradients on the model's parameters. Use check_gradient_flow on one device."
            )
            return
        self._run = CheckedFit(
            trainer, self._filter, self.patience, may_trace=self.trace != "never"
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.start()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None:
            return
        step = current_step(trainer)
        if step != run.step:
            first = step - run.first_step < self.first_n_steps
            changed = run.trainable_set_is_new()
            run.step, run.observer = step, None
            if first or changed or run.judge.wants_step or fires(step, self.every_n_steps):
                run.observe(traced=first or changed or self.trace == "always")
        self._listen_in_step(run.observer is not None)
        if run.observer is not None:
            run.observer.start_batch(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if (run := self._run) and run.observer:
            run.observer.note_loss(loss, ends_forward=pl_module.automatic_optimization)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `on_before_optimizer_step`, which a module that forgets to step never reaches.
        if (run := self._run) and run.observer and closes_window(trainer):
            run.observer.read_gradients(loss_scale(trainer) or engine_scale(trainer))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if (run := self._run) and run.observer:
            run.observer.note_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None or run.observer is None:
            return
        run.observer.close()
        if not closes_window(trainer):
            return
        if was_skipped(trainer):  # StepGuard tells of it, and it says nothing of the other steps
            run.observer = None
            return
        report = run.local_report()
        # Shown before the ranks meet, since one with unused parameters can leave the others stuck.
        urgent = run.unused_under_ddp(report)
        self._warn(urgent)
        report = self._over_ranks(replace(report, urgent=urgent), trainer)
        had_profile = bool(run.profiles)
        run.keep_profile(report)
        if run.profiles and not had_profile:  # at once, so that a run that is killed has one
            first = run.profiles[0]
            writer_for(trainer).table(
                keys.FLOW_LAYERS, _picture.COLUMNS, first.rows, step=first.step
            )
        if (period := self.picture_every_n_steps) and report.step - run.drawn_at >= period:
            self._draw(trainer, run)
        self._conclude(trainer, run, run.judge.assess(report), warned=bool(report.urgent))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()  # a module that skips the rest of an epoch skips the batch's end too

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.list_parameters()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_hooks()
        run, self._run = self._run, None
        if run is None:
            return
        self._draw(trainer, run)
        if rows := run.judge.experts.usage():
            writer_for(trainer).table(
                keys.FLOW_EXPERTS, ("expert", "share_of_checked_steps"), rows, step=run.step
            )
        last = None
        if loss_scale(trainer) is None and not zero_optimizer(trainer):  # it leaves no gradients
            run.observer = None
            last = self._over_ranks(run.local_report(), trainer)
        self._conclude(trainer, run, run.judge.conclude(last))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        run = self._run
        super().on_exception(trainer, pl_module, exception)
        if run is not None:  # no collective here: the other ranks may be anywhere
            findings = run.judge.new(run.explain(exception))
            self._record(trainer, findings, run.step)
            self._warn(findings)

    def _detach(self) -> None:
        self._remove_hooks()
        self._run = None

    def _remove_hooks(self) -> None:
        if self._run is not None and self._run.observer is not None:
            self._run.observer.close()

    def _over_ranks(self, report: StepReport, trainer: Trainer) -> StepReport:
        """Give every rank the same report, so that all of them decide alike with one collective."""
        return report if trainer.world_size == 1 else merge(self._gather(trainer)(report))

    def _conclude(
        self, trainer: Trainer, run: CheckedFit, findings: list[Finding], warned: bool = False
    ) -> None:
        for finding in run.judge.disproved(self.findings):
            self._withdraw(trainer, finding, run.step, "those parameters have learned since")
        if findings and self.on_finding == "raise":
            self._draw(trainer, run)
        self._act(trainer, findings, run.step, warned=warned)

    def _draw(self, trainer: Trainer, run: CheckedFit) -> None:
        if not run.profiles or run.profiles[-1].step == run.drawn_at:
            return
        first, latest = run.profiles[0], run.profiles[-1]
        run.drawn_at = latest.step
        if not trainer.is_global_zero or all(map(is_placeholder, trainer.loggers)):
            return
        writer = writer_for(trainer)
        with writer.together():
            if latest is not first:
                writer.table(keys.FLOW_LAYERS, _picture.COLUMNS, latest.rows, step=latest.step)
            if self.picture_every_n_steps is not None:
                picture = _picture.draw(latest, first)
                writer.image(keys.FLOW_PICTURE, picture, step=latest.step)


def _unwrapped(inventory: Inventory) -> Inventory:
    """Leave out what FSDP has added."""
    parts: dict[str, Any] = {
        field: {plain_name(name): value for name, value in named.items()}
        if isinstance(named, dict)
        else frozenset(map(plain_name, named))
        for field, named in vars(inventory).items()
    }
    for name, attribute in inventory.hidden.items():  # a wrapper lists its flat buffer
        if hasattr(type(inventory.modules[owner(attribute)]), "fsdp_modules"):
            del parts["hidden"][plain_name(name)], parts["parameters"][plain_name(name)]
    return Inventory(**parts)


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
