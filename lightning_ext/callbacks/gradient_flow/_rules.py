"""What is known about each parameter, and how much more it takes to report it.

Each rule returns a ``Suspicion``, or ``None`` when what it sees is part of healthy training. These
rules are all that keeps the check from crying wolf.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_ext._utils.devices import read_numbers
from lightning_ext.callbacks._check import Kind
from lightning_ext.callbacks._tracing._causes import Cause
from lightning_ext.callbacks._tracing._graph import fingerprint
from lightning_ext.callbacks._tracing._inventory import Inventory, owner, owners
from lightning_ext.callbacks.gradient_flow._observer import Reading, StepReport

FEW_STEPS = 5  # a rule of thumb: how many must agree before a lack of gradient is reported
FLAT_OPERATIONS = frozenset({"round", "sign", "sgn", "floor", "ceil", "trunc", "fix", "heaviside"})
_SATURATING = frozenset({"relu", "relu6", "hardtanh", "threshold", "sigmoid", "tanh", "gelu"})


@dataclass
class History:
    """One parameter over the whole fit."""

    fingerprint: float
    moved_at: tuple[int, int]  # step and epoch
    has_moved: bool = False
    has_learned: bool = False  # has had a gradient that is not zero


@dataclass
class Evidence:
    """One parameter over a run of consecutive checked steps.

    Attributes:
        steps: The steps that count towards the present suspicion.
        peak: The largest gradient, or ``None`` if there was never one.
        moved: Whether the weights changed since the check before these.
        stepped: Whether its optimizer's ``step`` was called.
        first_lr: Its learning rate on the first of these steps.
    """

    reading: Reading
    history: History
    first_lr: float | None
    steps: int = 0
    peak: float | None = None
    moved: bool = False
    stepped: bool = False
    cause: Cause | None = None


@dataclass(frozen=True)
class Suspicion:
    """A finding to be, after ``needs`` steps, or after ``at_end`` if the fit ends first."""

    kind: Kind
    needs: int
    at_end: int = FEW_STEPS
    reason: str = ""


@dataclass(frozen=True)
class Rules:
    """Judges each parameter in the light of all the others."""

    evidence: Mapping[str, Evidence]
    patience: int
    manual: bool
    traceable: bool
    step: int
    epoch: int

    def suspicions(self) -> dict[str, Suspicion]:
        learning = {name: e for name, e in self.evidence.items() if e.peak}
        in_use = (
            e
            for e in self.evidence.values()
            if e.peak is not None or (e.cause and e.cause.how in ("cut", "target", "escaped"))
        )
        libraries = {e.reading.library for e in in_use} - {None}
        owners = {owner(name) for name in learning}
        vanishes = any(
            (e.peak or 0) < (1e-6 if e.reading.dtype == "float16" else 1e-30)
            for e in learning.values()
        )
        leaders: dict[object, Evidence] = {}
        for e in sorted(learning.values(), key=lambda e: (len(e.reading.shape) > 1, e.peak)):
            if e.reading.group is not None:
                leaders[e.reading.group.key] = e

        suspicions = {}
        for name, e in self.evidence.items():
            if e.reading.hidden_in and e.peak is not None:
                found: Suspicion | None = Suspicion("unregistered_layer", 1, 1)
            elif e.peak is None:
                found = self._no_gradient(
                    e,
                    library_in_use=e.reading.library in libraries or e.reading.beside_frozen,
                    others_learn=bool(learning),
                )
            elif not e.peak:
                # A normalisation cancels the bias before it.
                cancelled = "bias" in name.rpartition(".")[2] and owner(name) in owners
                found = None if cancelled else self._zero_gradient(e, vanishes, bool(learning))
            elif (e.moved and not e.reading.is_new) or e.reading.is_cleared:
                found = None
            elif e.reading.group is None:
                found = Suspicion("not_in_optimizer", self._soon, 2)
            else:
                found = self._not_updating(e, leaders[e.reading.group.key])
            if found is not None:
                suspicions[name] = found
        return self._with_one_wait(suspicions)

    def _with_one_wait(self, suspicions: dict[str, Suspicion]) -> dict[str, Suspicion]:
        """Zeros that a later layer gets as input are one cause with the line that has made them."""
        zero = {
            n: self.evidence[n].cause for n, s in suspicions.items() if s.kind == "zero_gradient"
        }
        if not any(cause and cause.how == "zero_input" for cause in zero.values()):
            return suspicions
        soonest = min((suspicions[name] for name in zero), key=lambda suspicion: suspicion.needs)
        return suspicions | dict.fromkeys(zero, soonest)

    @property
    def _soon(self) -> int:
        """Enough for a proven cause, except under manual optimization, where parts take turns."""
        return self.patience if self.manual else min(FEW_STEPS, self.patience)

    @property
    def _long(self) -> int:
        return 5 * self.patience

    def _explained(self, e: Evidence) -> bool:
        """Say whether a trace has told, or never will tell, the cause."""
        return e.cause is not None or not self.traceable or e.steps >= FEW_STEPS

    def _no_gradient(
        self, e: Evidence, *, library_in_use: bool, others_learn: bool
    ) -> Suspicion | None:
        how = e.cause.how if e.cause else None
        if e.reading.group is None or e.reading.hidden_in or how == "target":
            return None  # a teacher
        if e.history.has_moved and not e.history.has_learned:
            return None  # updated by other means, as an average of other weights is
        if e.reading.stray:
            return None if e.history.has_learned else Suspicion("not_in_model", self._soon, 2)
        if how in ("cut", "escaped"):
            if e.history.has_learned or self.manual:
                return Suspicion("no_gradient", self.patience)
            return Suspicion("no_gradient", self._soon, 1)
        if how == "branch" and others_learn:
            return None  # a head whose task is rare
        if how == "no_backward":
            return Suspicion("no_gradient", self._long)
        if self._explained(e) and (e.history.has_learned or library_in_use):
            return None  # a branch not taken just now, or a library's optional part
        return Suspicion("no_gradient", self.patience)

    def _zero_gradient(self, e: Evidence, vanishes: bool, others_learn: bool) -> Suspicion | None:
        if e.reading.group is None or e.reading.stray or (e.reading.may_be_idle and others_learn):
            return None
        if e.cause and e.cause.how == "after_cut":
            return None  # the cut is the finding
        if e.cause and e.cause.how in ("weighted_zero", "masked") and others_learn:
            return None  # a term that is still to be warmed up, or whose labels are rare
        site = e.cause.site if e.cause else None
        operation = site.operation.rstrip("_") if site else None
        if operation in FLAT_OPERATIONS:
            return Suspicion("zero_gradient", self._soon, 3)
        if vanishes:
            return None  # it faded away through the layers, which the picture shows
        if operation in _SATURATING:
            return Suspicion("zero_gradient", self.patience)
        if e.history.has_learned and self._explained(e):
            return None  # a loss that is met exactly, or a task with no labels just now
        # In the loss, a task whose labels are rare looks the same for a while.
        in_loss = site is not None and (not site.module or operation == "cross_entropy")
        return Suspicion("zero_gradient", self._long if in_loss else self.patience)

    def _not_updating(self, e: Evidence, leader: Evidence) -> Suspicion | None:
        """``leader`` is the matrix with the largest gradient in the same parameter group."""
        group = e.reading.group
        assert group is not None
        assert e.peak is not None
        assert leader.peak is not None
        if group.lr == 0 == group.planned_lr == e.first_lr:
            return Suspicion("not_updating", self._soon, FEW_STEPS, "zero_lr")
        if not e.stepped and not leader.moved:  # manual accumulation can be long
            needs = self._long if self.manual else self._soon
            at_end = needs if leader.history.has_moved else FEW_STEPS
            return Suspicion("not_updating", needs, at_end, "no_step")
        if group.lr is not None and e.first_lr is not None and group.lr > e.first_lr:
            return None  # warming up
        reason = "zero_lr" if group.lr == 0 else "rounding"
        if group.lr is not None and group.lr < (group.planned_lr or 0) / 2:
            # A schedule holds it low: a warm-up by epochs, or the tail of a decay.
            step, epoch = e.history.moved_at
            if leader.moved or self.epoch - epoch < 2 or self.step - step < self.step / 2:
                return None
            return Suspicion("not_updating", self.patience, self.patience, reason)
        # While the leader moves, a small gradient that is lost is a vanishing one, and no alarm.
        coarse = e.reading.dtype in ("float16", "bfloat16") and e.peak > leader.peak / 20
        if leader.moved and not coarse:
            return None
        at_end = self.patience if leader.moved else FEW_STEPS
        return Suspicion("not_updating", self.patience, at_end, reason)


class Experts:
    """Like modules in a list are experts if a router picks among them, or if their use varies."""

    def __init__(self) -> None:
        self._mixtures: set[str] = set()
        self._checks: Counter[str] = Counter()
        self._uses: Counter[str] = Counter()
        self._was_called: dict[str, bool] = {}

    def note(self, report: StepReport) -> None:
        """Take a checked step."""
        peaks: defaultdict[str, list[float | None]] = defaultdict(list)
        for reading in report.readings.values():
            for member in reading.member_of:
                peaks[member].append(reading.peak)
        in_use = {owner(member) for member, found in peaks.items() if any(found)}
        self._mixtures |= report.routed & in_use
        for member, found in peaks.items():
            is_called = any(peak is not None for peak in found)
            rests = self._uses[member] and not any(found)
            if owner(member) in in_use and (
                rests or self._was_called.get(member, is_called) != is_called
            ):
                self._mixtures.add(owner(member))
            if owner(member) in in_use:
                self._was_called[member] = is_called
                self._checks[member] += 1
                self._uses[member] += any(found)

    def is_waiting(self, reading: Reading) -> bool:
        """Say whether a parameter is of an expert that has not been chosen yet."""
        return any(owner(m) in self._mixtures and not self._uses[m] for m in reading.member_of)

    def usage(self) -> list[tuple[str, float]]:
        """Return each expert, with the share of the checked steps on which it learned."""
        experts = (member for member in self._checks if owner(member) in self._mixtures)
        return [(member, self._uses[member] / self._checks[member]) for member in experts]


def averages(inventory: Inventory) -> set[str]:
    """Name the modules that may keep an average: torch's own, and copies of a whole network.

    It waits for the device, so it is for the start of a fit, when a copy still equals its original.
    """
    real = {
        n: p for n, p in inventory.parameters.items() if not nn.parameter.is_lazy(p) and p.numel()
    }
    inside: defaultdict[str, list[str]] = defaultdict(list)
    for name in real:
        for module in owners(owner(name)):
            inside[module].append(name)
    least, alike = sum(p.numel() for p in real.values()) / 4, defaultdict(list)
    for module, names in inside.items():
        if module not in inventory.members and sum(real[name].numel() for name in names) >= least:
            alike[tuple(real[name].shape for name in names)].append(module)
    found = {name for name, m in inventory.modules.items() if isinstance(m, AveragedModel)}
    for first, second in (pair for group in alike.values() for pair in combinations(group, 2)):
        pairs = [(real[a], real[b]) for a, b in zip(inside[first], inside[second], strict=True)]
        if inside[first] != inside[second] and all(
            read_numbers([fingerprint(a) == fingerprint(b) for a, b in pairs])
        ):
            found |= {first, second}
    return found
