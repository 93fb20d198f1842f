"""Tell a mixture's rarely chosen experts from layers that were forgotten."""

from collections import Counter, defaultdict

from lightning_ext._diagnosis._flow._readings import Reading, StepReport
from lightning_ext._diagnosis._inventory import owner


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
