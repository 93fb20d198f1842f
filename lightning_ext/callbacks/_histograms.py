"""Histograms of a model's weights, gradients, activations and updates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_ext._compat.hooks import was_skipped
from lightning_ext._compat.lightning import (
    closes_window,
    current_step,
    engine_scale,
    gradient_scale,
    hides_parameters,
    is_trial,
    loss_scale,
    swaps_parameters,
)
from lightning_ext._compat.sharding import plain_name
from lightning_ext._training.ranks import Shares
from lightning_ext._utils import keys
from lightning_ext._utils.batches import fields_of
from lightning_ext._utils.devices import read_squared_norms
from lightning_ext._utils.errors import InputError, check_choice, check_count
from lightning_ext._utils.masks import KnowsPadding
from lightning_ext.callbacks._selection import NameFilter, Schedule, SparseSchedule
from lightning_ext.callbacks._watcher import Watcher
from lightning_ext.stats import (
    SCALES,
    Gather,
    Histogram,
    Pool,
    Sample,
    Scale,
    Statistic,
    alone,
    check_statistics,
    describe,
    is_sharded,
    statistics_of,
    thinned,
    with_host_fallback,
)
from lightning_ext.summary import can_record
from lightning_ext.writers import writer_for


class ActivationTap:
    """Pools the outputs of one step's batches, by module name.

    The hook is torch's global one. A hook on a module would be copied and pickled with the model,
    and would turn off the fused path of a frozen ``TransformerEncoderLayer``, changing its result.

    Args:
        model: Its submodules are named as ``named_modules`` names them.
        wanted: Says, given a name and whether that module called no other, whether to keep it.
    """

    def __init__(self, model: nn.Module, wanted: Callable[[str, bool], bool]) -> None:
        self.pool = Pool()
        self._wanted = wanted
        # A parametrization computes a weight: it is no layer, and its owner is still innermost.
        lists = (m for m in model.modules() if isinstance(m, ParametrizationList))
        weights = {module for listed in lists for module in listed.modules()}
        self._names = {m: name for name, m in _modules(model).items() if m not in weights}
        self._called: set[nn.Module] = set()
        self._mask: Tensor | None = None
        self._handle: RemovableHandle | None = None
        self.fault: Exception | None = None  # which is raised once the user's step is over

    def __getstate__(self) -> dict[str, Any]:
        """A handle would bring along every global hook."""
        return vars(self) | {"_handle": None}

    def open(self, padding_mask: Tensor | None) -> None:
        """Start on a batch, whose real positions are where ``padding_mask`` is true."""
        self.close()
        self._mask = padding_mask
        self._handle = nn.modules.module.register_module_forward_hook(self._attempt)

    def close(self) -> None:
        """Remove the hook, if it is there."""
        if self._handle is not None:
            self._handle.remove()
        self._handle = self._mask = None

    def _attempt(self, module: nn.Module, inputs: object, output: object) -> None:
        try:
            if can_record() and module in self._names and self.fault is None:
                self._record(module, output)
        except Exception as error:
            self.fault = error

    def _record(self, module: nn.Module, output: object) -> None:
        self._called.add(module)
        innermost = not any(m in self._called for m in module.modules() if m is not module)
        tensor = _first_tensor(output)
        if tensor is None or not self._wanted(self._names[module], innermost):
            return
        mask = self._mask
        if tensor.is_nested:  # a transformer's own way of leaving padding out
            tensor, mask = torch.cat(tensor.detach().unbind()), None
        padded = mask is not None and tensor.ndim >= 3 and tensor.shape[:2] == mask.shape
        self.pool.add(self._names[module], tensor, mask if padded else None)


@dataclass
class _Step:
    """What has been gathered on a step that is due."""

    tap: ActivationTap | None
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    optimizers: set[int] = field(default_factory=set)
    gradient_squares: list[float] = field(default_factory=list)
    before_update: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)


class HistogramSummary(Watcher):
    """Logs histograms of weights, gradients, activations and updates to all loggers.

    A tensor that holds NaNs or infinities also gets ``<key>/nan_count`` or ``<key>/inf_count``.
    Under FSDP and ZeRO each histogram is that of the whole tensor.

    Activations are pooled over the step's batches and all ranks. Their copies beyond 256 MiB are
    binned on the CPU, as is everything if the device runs out of memory. Gradients and updates are
    those of the optimizers that step on the logged step, so for optimizers that take turns, choose
    an interval that hits each. Nothing extra is written when a run stops, so a resumed run logs the
    same series as an unbroken one.

    Args:
        every_n_steps: Log every this many steps. If neither interval is set, it logs every 1,000
            steps and as each epoch ends, though short epochs only about every ten steps.
        every_n_epochs: Log on the last step of every this many epochs.
        first_step: Also log on step 0, to show where training started from. By default it
            does if neither interval is set.
        bins: The number of bins.
        weights: Log ``weights/<parameter>``, after the step's update.
        gradients: Log ``gradients/<parameter>``, unscaled and before clipping, and the norm of
            all gradients as ``gradients/global_norm``.
        activations: Log ``activations/<module>`` for each leaf module, and any that
            ``include`` names in full. Padding is excluded for this package's modules.
        updates: Log ``updates/<parameter>``, the step's change, and ``updates/<parameter>/ratio``,
            its norm over the parameter's. This holds a copy of the parameters during the step.
        include: Patterns for the names, or the whole keys, to log. The default is all.
        exclude: Patterns for those to leave out.
        scale: ``"log"`` bins ``log10(abs(x))``.
        statistics: Also log these as ``<key>/<statistic>``: any of ``mean``, ``rms``, ``norm``,
            ``min``, ``max``, ``zero_share``, ``nan_count`` and ``inf_count``.
        histograms: Turn this off to log only the statistics.
        max_series: The most tensors of each kind to log. The rest are dropped, with a warning.
        max_values: For a larger weight, gradient or update, bin a fixed sample of at most this
            many values. One that holds a NaN or an infinity is still binned in full.

    Example:
        >>> histograms = HistogramSummary(every_n_steps=100, include=["encoder.*"], updates=True)
        >>> trainer = Trainer(callbacks=[histograms])
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        *,
        first_step: bool | None = None,
        bins: int = 64,
        weights: bool = True,
        gradients: bool = True,
        activations: bool = False,
        updates: bool = False,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        scale: Scale = "linear",
        statistics: list[Statistic] | None = None,
        histograms: bool = True,
        max_series: int = 500,
        max_values: int | None = None,
    ) -> None:
        is_default = every_n_steps is None and every_n_epochs is None
        first_step = is_default if first_step is None else first_step
        bins = check_count("bins", bins)
        max_series = check_count("max_series", max_series)
        check_choice("scale", scale, SCALES)
        self.bins, self.histograms, self.first_step = bins, histograms, first_step
        self.scale: Scale = scale if histograms else "linear"
        self.statistics = check_statistics("statistics", statistics or ())
        self.max_values = None if max_values is None else check_count("max_values", max_values)
        if self.max_values and self.statistics:
            raise InputError(
                "With max_values, statistics would be those of a sample. Log them with a second "
                "HistogramSummary(histograms=False, statistics=...)."
            )
        kinds = {"weights": weights, "gradients": gradients, "updates": updates}
        kinds["activations"] = activations
        self._asked = self._kinds = [kind for kind, wanted in kinds.items() if wanted]
        if not self._asked or not (histograms or self.statistics):
            raise InputError(
                "HistogramSummary has nothing to log. Turn on weights, gradients, activations or "
                "updates, and leave histograms on or list some statistics."
            )
        self._schedule = (
            SparseSchedule(1000, 1) if is_default else Schedule(every_n_steps, every_n_epochs)
        )
        self._series = TensorSelection(NameFilter(include, exclude), max_series)
        self._step: _Step | None = None
        self._was_due = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._kinds, self._was_due = self._asked, False
        if hides_parameters(trainer) and self._asked != ["activations"]:
            self._kinds = [kind for kind in self._asked if kind == "activations"]
            rank_zero_warn(
                f"HistogramSummary logs no weights, gradients or updates under "
                f"{type(trainer.strategy).__name__}, which does not expose whole tensors. "
                "DDP, FSDP and ZeRO are supported."
            )
        if self.histograms and not trainer.loggers and not is_trial(trainer):
            rank_zero_warn(
                "HistogramSummary has nowhere to send its histograms, because the Trainer has no "
                "logger. Give it one, such as JSONLogger()."
            )
        self._series.start(pl_module, self._asked)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._step is None:
            is_due = self._schedule.due(trainer) or (self.first_step and not current_step(trainer))
            self._listen_in_step(is_due)
            if not is_due:
                return
            tapped = "activations" in self._kinds
            self._step = _Step(
                ActivationTap(pl_module, self._series.admits_module) if tapped else None
            )
        if self._step.tap is not None:
            mask = pl_module.padding_mask(batch) if isinstance(pl_module, KnowsPadding) else None
            self._step.tap.open(mask)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        step = self._step
        # LBFGS comes here for each trial point. The first has the weights that the step began with.
        if step is None or id(optimizer) in step.optimizers:
            return
        if trainer.strategy.handles_gradient_accumulation and not closes_window(trainer):
            return  # DeepSpeed comes here after every micro-batch
        step.optimizers.add(id(optimizer))
        shares = Shares(trainer)
        groups = (shares.flat.optimizer(optimizer) if shares.flat else optimizer).param_groups
        held = {p for group in groups for p in group["params"]}
        named = {name: p for name, p in _parameters(pl_module).items() if p in held}
        gradients = {n: g for n, p in named.items() if (g := shares.gradient(p)) is not None}
        if "gradients" in self._kinds and gradients:
            scale, gather = gradient_scale(trainer, optimizer), self._gather_shards(trainer)
            squares = sum(gather(sum(read_squared_norms(list(gradients.values())))))
            # A GradScaler finds its scale by overflowing, and skips those steps.
            if not math.isfinite(squares) and (loss_scale(trainer) or engine_scale(trainer)):
                step.scalars[keys.NO_GRADIENTS] = 1
                return
            self._describe(step, self._samples("gradients", gradients), gather, scale)
            step.gradient_squares.append(squares / scale**2)
        if "updates" in self._kinds:
            for name, p in named.items():
                wanted = p.requires_grad and self._series.admits("updates", name)
                if wanted and name not in step.before_update:
                    share = shares.weights(p)
                    step.before_update[name] = p, with_host_fallback(share.clone, share.cpu)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if (step := self._step) is None:
            return
        if step.tap is not None:
            step.tap.close()
            if step.tap.fault is not None:
                raise step.tap.fault
        if not closes_window(trainer):
            return
        self._step, self._was_due = None, True
        gather = self._gather_shards(trainer)
        if "weights" in self._kinds:
            shares = Shares(trainer)
            weights = {name: shares.weights(p) for name, p in _parameters(pl_module).items()}
            self._describe(step, self._samples("weights", weights), gather)
        if was_skipped(trainer):
            step.scalars[keys.NO_GRADIENTS] = 1
        if step.gradient_squares:
            step.scalars[keys.GLOBAL_NORM] = math.sqrt(sum(step.gradient_squares))
        if step.before_update:
            self._describe_updates(trainer, step, gather)
        if step.tap is not None:
            self._describe_activations(trainer, step, step.tap)
        writer = writer_for(trainer)
        with writer.together():
            writer.scalars(step.scalars)
            writer.histograms(step.histograms)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._detach()  # a module can end the epoch with no `on_train_batch_end`

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._was_due:
            self._schedule.warn_if_never_due("HistogramSummary", trainer)

    def _detach(self) -> None:
        if self._step is not None and self._step.tap is not None:
            self._step.tap.close()
        self._step = None

    def _may_meet(self, trainer: Trainer) -> bool:
        return trainer.world_size > 1 and ("activations" in self._asked or _has_shards(trainer))

    def _gather_shards(self, trainer: Trainer) -> Gather:
        return self._gather(trainer) if _has_shards(trainer) else alone

    def _samples(self, kind: str, tensors: dict[str, Tensor]) -> dict[str, Sample]:
        samples = self._series.samples(kind, tensors)
        return thinned(samples, self.max_values) if self.max_values else samples

    def _describe(
        self, step: _Step, samples: dict[str, Sample], gather: Gather, divisor: float = 1.0
    ) -> dict[str, Histogram]:
        shown, plain = describe(samples, self.bins, self.scale, divisor=divisor, gather=gather)
        if self.histograms:
            step.histograms |= shown
        for key, found in plain.items():
            step.scalars |= statistics_of(key, found, self.statistics)
        return plain

    def _describe_updates(self, trainer: Trainer, step: _Step, gather: Gather) -> None:
        def squares() -> list[float]:
            kept = [tensor for _, tensor in step.before_update.values()]
            return list(map(sum, zip(*gather(read_squared_norms(kept)), strict=True)))

        before, shares = squares(), Shares(trainer)
        changes = {
            name: torch.sub(shares.weights(p).to(old.device), old, out=old)
            for name, (p, old) in step.before_update.items()
        }
        self._describe(step, self._samples("updates", changes), gather)
        for name, size, change in zip(changes, before, squares(), strict=True):
            if size:  # a parameter that starts at zero has no ratio
                step.scalars[f"updates/{name}/ratio"] = math.sqrt(change / size)

    def _describe_activations(self, trainer: Trainer, step: _Step, tap: ActivationTap) -> None:
        samples = {f"activations/{name}": sample for name, sample in tap.pool.samples.items()}
        if not self._describe(step, samples, self._gather(trainer)):
            self._series.warn_once(
                "HistogramSummary saw no activations. It cannot see inside compiled code, and "
                "logs only modules that call no other, unless include names one in full."
            )


def _parameters(model: LightningModule) -> dict[str, Tensor]:
    """Return the named parameters, less those of lazy modules that have not run yet."""
    return {plain_name(n): p for n, p in model.named_parameters() if not nn.parameter.is_lazy(p)}


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the named submodules. One that FSDP has wrapped takes its wrapper's place."""
    return {plain_name(name): module for name, module in model.named_modules() if name}


def _has_shards(trainer: Trainer) -> bool:
    """Without them, rank 0 has every parameter whole and need not wait for the others."""
    return swaps_parameters(trainer) or any(map(is_sharded, trainer.lightning_module.parameters()))


class TensorSelection:
    """Admits the first ``limit`` names of each kind that pass the filter, and keeps to those."""

    def __init__(self, wanted: NameFilter, limit: int) -> None:
        self._wanted, self._limit = wanted, limit
        self._admitted: dict[str, set[str]] = {}
        self._warned: set[str] = set()

    def start(self, model: nn.Module, kinds: Sequence[str]) -> None:
        """Forget any earlier model, and warn of patterns that match nothing in this one."""
        self._admitted, self._warned = {kind: set() for kind in kinds}, set()
        if self._wanted.include:
            modules = list(_modules(model))
            parameters = [plain_name(name) for name, _ in model.named_parameters()]
            pairs = [(k, n) for k in kinds for n in (modules if k == "activations" else parameters)]
            names = [name for _, name in pairs] + [f"{kind}/{name}" for kind, name in pairs]
            self._wanted.warn_unmatched("HistogramSummary", names)

    def admits(self, kind: str, name: str) -> bool:
        """Say whether ``<kind>/<name>`` is logged."""
        admitted = self._admitted[kind]
        if name not in admitted and self._wanted(name, f"{kind}/{name}"):
            if len(admitted) < self._limit:
                admitted.add(name)
            else:
                self.warn_once(
                    f"HistogramSummary logs only the first {self._limit} {kind}. Choose with "
                    "include and exclude, or raise max_series."
                )
        return name in admitted

    def admits_module(self, name: str, innermost: bool) -> bool:
        """Say whether a module's output is logged. A container's repeats its last child's."""
        named = not {name, f"activations/{name}"}.isdisjoint(self._wanted.include)
        return (innermost or named) and self.admits("activations", name)

    def samples(self, kind: str, tensors: Mapping[str, Tensor]) -> dict[str, Sample]:
        """Return the admitted tensors, by the keys under which they are logged."""
        return {f"{kind}/{n}": Sample().add(t) for n, t in tensors.items() if self.admits(kind, n)}

    def warn_once(self, message: str) -> None:
        """Warn, unless this run has had the same warning."""
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)


def _first_tensor(output: object) -> Tensor | None:
    """Return a module's main result: an RNN's outputs, or a packed sequence's data."""
    return next((field for field in fields_of(output).values() if isinstance(field, Tensor)), None)
