"""Which of a model's tensors ``HistogramSummary`` logs: the filter, and the cap on their number."""

from collections.abc import Mapping, Sequence

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_ext.callbacks._shared._filters import NameFilter
from lightning_ext.stats import Sample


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
            modules = [name for name, _ in model.named_modules() if name]
            parameters = [name for name, _ in model.named_parameters()]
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
