"""Find the settings in which runs differ, and the runs that differ only by seed."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from lightning_ext.report._run import Run
from lightning_ext.report._settings import USED

UNSET = "–"  # noqa: RUF001

_SEED = re.compile(r"(^|[._])(seed|seed_everything|random_state)$")
# Where a run's files go, and what it prints, say nothing about what it learns.
_INCIDENTAL = re.compile(
    r"^trainer\.(logger|default_root_dir|enable_progress_bar|enable_model_summary)"
    r"|^general\.(output|config)$|\.(dirpath|save_dir|log_dir|output_dir|run_name)$"
)

Columns = dict[str, list[str]]


def run_names(runs: list[Run]) -> list[str]:
    """Return the parts of their paths that tell the runs apart."""
    parts = [Path(os.path.abspath(run.folder)).parts for run in runs]  # noqa: PTH100
    while len({own[0] for own in parts}) == 1 and min(map(len, parts)) > 1:
        parts = [own[1:] for own in parts]
    while len({own[-1] for own in parts}) == 1 and min(map(len, parts)) > 1:
        parts = [own[:-1] for own in parts]
    return ["/".join(own) for own in parts]


def differences(runs: list[Run]) -> Columns:
    """Return each run's value of each setting that is not the same in all.

    A setting is often stored twice, as it was given and as it was used. It is listed once.
    """
    flat = [
        {f"{group}.{name}": v for group, rows in run.settings.items() for name, v in rows.items()}
        for run in runs
    ]
    names = dict.fromkeys(name for settings in flat for name in settings)
    kept: Columns = {}
    for name in sorted(names, key=lambda name: not name.startswith(f"{USED}.")):
        values = [settings.get(name, UNSET) for settings in flat]
        # A run that recorded nothing of what it used does not differ in all of that.
        is_recorded = name.startswith((f"{USED}.", "callbacks."))
        known = {
            v
            for v, own in zip(values, flat, strict=True)
            if not is_recorded or f"{USED}.model" in own or name in own
        }
        matters = len(known) > 1 and not _INCIDENTAL.search(name)
        if matters and not any(_repeats(name, values, *earlier) for earlier in kept.items()):
            kept[name] = values
    short = {name: name.partition(".")[2] for name in kept}
    uses = Counter(short.values())
    return {name if uses[short[name]] > 1 else short[name]: kept[name] for name in kept}


def _repeats(name: str, values: list[str], other: str, others: list[str]) -> bool:
    def word(name: str) -> str:
        last = name.rpartition(".")[2]
        return {"lr": "learning_rate", "seed_everything": "seed"}.get(last, last)

    # A parameter group's own values follow from the optimizer's, or from the run's length.
    is_derived = name.startswith(f"{USED}.groups.")
    same_setting = word(name) == word(other) or (is_derived and not _SEED.search(other))
    pairs = set(zip(values, others, strict=True))
    return same_setting and len(pairs) == len(set(others))


def seed_groups(columns: Columns, count: int) -> list[list[int]]:
    """Return the runs' indices in groups. Those in one group differ by seed alone."""
    seeds = [values for name, values in columns.items() if _SEED.search(name)]
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index in range(count):
        alike[tuple(values[index] for values in without_seeds(columns).values())].append(index)
    groups = []
    for members in alike.values():
        varies = any(len({values[index] for index in members}) > 1 for values in seeds)
        groups += [members] if varies else [[index] for index in members]
    return groups


def without_seeds(columns: Columns) -> Columns:
    """Return the settings that are not seeds."""
    return {name: values for name, values in columns.items() if not _SEED.search(name)}
