"""Work out where NaNs began, which is usually before the step that first logged one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_ext._utils import keys
from lightning_ext.report._logs import Series, Summaries
from lightning_ext.report._names import Epochs, direction, is_rate, loss_names, split_name

_TENSOR_COUNTER = re.compile("/(nan|inf)_count$")
_STATISTIC = re.compile(r"/(mean|rms|min|max|zero_share)$")  # which is NaN for an empty tensor too
_MOST_ONSETS = 20
_STEPS_TO_BE_DEAD = 5  # as many bad steps in a row as make a moving average NaN


@dataclass(frozen=True)
class Onset:
    """NaN or inf began on a step from ``earliest`` to ``step``, and was logged at ``noticed``."""

    earliest: int
    step: int
    noticed: int

    @property
    def as_death(self) -> str:
        """The label for a run that never recovered."""
        return f"dead {'since' if self.earliest == self.step else 'by'} step {self.step:,}"

    def words(self, epochs: Epochs) -> str:
        """Say when it began, no more exactly than is known."""
        if self.earliest == self.step:
            return epochs.when(self.step)
        return f"some step from {self.earliest:,} to {self.step:,}"


@dataclass(frozen=True)
class Faults:
    """Where each series or tensor turned NaN or infinite, and where the run died, if it did.

    Attributes:
        is_guarded: Whether ``StepGuard`` skipped every step since then, which kept the weights.
    """

    onsets: dict[str, list[Onset]]
    death: Onset | None
    is_guarded: bool = False

    @property
    def first(self) -> Onset | None:
        """The earliest of all."""
        firsts = [onsets[0] for onsets in self.onsets.values()]
        return min(firsts, key=lambda onset: (onset.step, -onset.earliest), default=None)

    def is_dead_at(self, step: int) -> bool:
        """Say whether the run had died by this step."""
        return self.death is not None and step >= self.death.step


def find_faults(scalars: Mapping[str, Series], summaries: Summaries, batches: int | None) -> Faults:
    """Return a run's faults. ``batches`` is how many make a step over all ranks, if known."""
    found: dict[str, list[Onset]] = {}
    ends_badly: set[str] = set()
    for name, series in scalars.items():
        if counter := _TENSOR_COUNTER.search(name):
            tensor = name[: counter.start()]
            logged = [record["step"] for record in summaries.histograms.get(tensor, [])]
            steps = np.union1d(series.steps, logged).astype(np.int64)
            bad = np.isin(steps, series.steps[series.values > 0])
            found[tensor] = _merged(found.get(tensor, []), _onsets(steps, bad))
        elif not _STATISTIC.search(name) and (bad := ~np.isfinite(series.values)).any():
            found[name] = _onsets(series.steps, bad)
            ends_badly |= {name} if bad[-1] else set()
    # Not a histogram's own inf_count: on a log scale, that counts zeros.
    for name, records in summaries.histograms.items():
        steps, bad = (
            np.array([record[key] for record in records]) for key in ("step", "nan_count")
        )
        found[name] = found.get(name) or _onsets(steps, bad > 0)
    for name, series in scalars.items():
        if (average := name.removesuffix(keys.NON_FINITE_SUFFIX)) != name:
            onsets, is_lost = _counted(series, scalars.get(average, series), batches)
            found[average] = onsets or found.get(average, [])
            ends_badly |= {average} if is_lost and average in scalars else set()

    incidents = summaries.texts.get(keys.INCIDENTS, [])
    exact = {r["step"] for r in incidents if r.get("finding", {}).get("kind") == "non_finite"}
    losses = loss_names(scalars, "train", "")
    exact |= {o.step for name in losses for o in found.get(name, []) if o.earliest == o.step}
    found = {name: [_sharpened(o, exact) for o in onsets] for name, onsets in found.items()}
    death = _death(scalars, found, ends_badly) or _endless_skipping(scalars, exact)
    kept = {name: onsets[:_MOST_ONSETS] for name, onsets in found.items() if onsets}
    return Faults(kept, death, death is not None and _skipped_since(scalars, death.step))


def _skipped_since(scalars: Mapping[str, Series], step: int) -> bool:
    if (skipped := scalars.get(keys.SKIPPED_STEPS)) is None:
        return False
    names = [keys.SKIPPED_STEPS, *loss_names(scalars, "train", "")]
    last = max(int(scalars[name].steps[-1]) for name in names)
    before = skipped.values[skipped.steps < step].max(initial=0)
    return bool(skipped.values[-1] - before > last - step)


def _onsets(steps: np.ndarray, bad: np.ndarray) -> list[Onset]:
    """Return the starts of the first stretches of bad values, and of the last."""
    starts = np.flatnonzero(bad & np.append(True, ~bad[:-1])).tolist()
    return [
        Onset(int(steps[i - 1]) + 1 if i else 0, int(steps[i]), int(steps[i]))
        for i in starts[:_MOST_ONSETS] + starts[_MOST_ONSETS:][-1:]
    ]


def _merged(some: list[Onset], others: list[Onset]) -> list[Onset]:
    return sorted({onset.step: onset for onset in some + others}.values(), key=lambda o: o.step)


def _counted(counter: Series, average: Series, batches: int | None) -> tuple[list[Onset], bool]:
    """Count back from a moving average's running count of bad batches to the first of them.

    Also returns whether the last stretch of bad steps goes on to the end.
    """
    steps = np.union1d(counter.steps, average.steps)
    counts = np.zeros(len(steps))
    counts[np.isin(steps, counter.steps)] = np.nan_to_num(counter.values, posinf=0)
    growth, lengths = np.diff(counts, prepend=0), np.diff(steps, prepend=-1)
    all_bad = growth >= lengths
    is_lost = np.isin(steps, average.steps[~np.isfinite(average.values)])
    # Whether the stretch before each logged step ended in bad steps.
    continues = np.append(False, (all_bad | is_lost)[:-1] | ((growth[:-1] > 0) & all_bad[1:]))
    onsets = []
    for i in np.flatnonzero((growth > 0) & ~continues).tolist():
        step, earliest = int(steps[i]), int(steps[i] - lengths[i] + 1)
        goes_on = i + 1 < len(steps) and all_bad[i + 1]
        each = math.ceil(growth[i + 1] / lengths[i + 1]) if goes_on else is_lost[i] and batches
        began = max(step + 1 - math.ceil(growth[i] / each), earliest) if each else step
        onsets.append(Onset(began if each else earliest, began, step))
    to_the_end = is_lost[-1] or (all_bad[-1] and lengths[-1] >= _STEPS_TO_BE_DEAD)
    return onsets, bool(to_the_end and onsets)


def _sharpened(onset: Onset, exact: set[int]) -> Onset:
    """Move an onset to a step within it that is known to have been bad."""
    within = [step for step in exact if onset.earliest <= step <= onset.step]
    if not within:
        return onset
    step = onset.step if onset.step in exact else min(within)
    while step - 1 in exact and step > onset.earliest:
        step -= 1
    return Onset(step, step, onset.noticed)


def _death(
    scalars: Mapping[str, Series], onsets: Mapping[str, list[Onset]], ends_badly: set[str]
) -> Onset | None:
    """Return where the training loss turned bad for good."""

    def last_good(name: str) -> int:
        series = scalars[name]
        return onsets[name][-1].earliest - 1 if name in ends_badly else int(series.steps[-1])

    losses = loss_names(scalars, "train", "")
    good = max(map(last_good, losses), default=-1)
    bad = [name for name in losses if name in ends_badly and scalars[name].steps[-1] > good]
    per_step = [name for name in bad if split_name(name)[2] != "epoch"]
    # One skipped step can spoil an epoch's mean.
    if not (per_step or (bad and keys.SKIPPED_STEPS not in scalars)):
        return None
    step = min(onsets[name][-1].step for name in per_step or bad)
    noticed = min(onsets[name][-1].noticed for name in per_step or bad)
    is_one_point = noticed == max(scalars[name].steps[-1] for name in bad) and step == noticed
    if is_one_point and any(last_good(name) >= step for name in loss_names(scalars, "val")):
        return None
    return Onset(min(good + 1, step), step, noticed)


def _endless_skipping(scalars: Mapping[str, Series], bad_steps: set[int]) -> Onset | None:
    """Return where ``StepGuard`` began to skip every step, if it did so to the end."""
    if (skipped := scalars.get(keys.SKIPPED_STEPS)) is None:
        return None
    steps = set(skipped.steps[np.diff(skipped.values, prepend=0) > 0].tolist())
    first = last = int(skipped.steps[-1])
    while first - 1 in steps:
        first -= 1
    goes_on = any(scalars[name].steps[-1] > last for name in loss_names(scalars, "train", ""))
    is_dead = last in steps and last - first + 1 >= _STEPS_TO_BE_DEAD and not goes_on
    return Onset(first, first, first) if is_dead and any(s >= first for s in bad_steps) else None


def without_dead_values(scalars: Mapping[str, Series], faults: Faults) -> dict[str, Series]:
    """Turn into NaN the scores of a dead model: a stale average, or the accuracy of NaN logits."""
    cleaned = dict(scalars)
    if faults.death is None:
        return cleaned
    losses = {stage: loss_names(scalars, stage)[:1] for stage in ("val", "test")}
    for name, series in scalars.items():
        stage = split_name(name)[0]
        is_score = direction(name) or (stage in losses and not is_rate(name))
        if not is_score or f"/{keys.CONSTANT_PREFIX}" in name:
            continue
        dead = series.steps >= faults.death.step
        for loss in (scalars[loss] for loss in losses.get(stage, [])):
            # With a finite loss, the weights were kept safe or came from an earlier checkpoint.
            dead &= ~np.isin(series.steps, loss.steps[np.isfinite(loss.values)])
        if stage != "test" or losses["test"]:
            cleaned[name] = Series(series.steps, np.where(dead, np.nan, series.values))
    return cleaned
