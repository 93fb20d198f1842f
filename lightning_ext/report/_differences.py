"""Find the settings in which runs differ, and the runs that differ only by seed."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from lightning_ext.report._run import Run
from lightning_ext.report._settings import USED

UNSET = "–"  # noqa: RUF001

_SEED = re.compile(r"(^|[._])(seed|seed_everything|random_state)$")
_GROUP = re.compile(rf"^{USED}\.groups\.(.+)\.(\w+)$")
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
    flat = [_flattened(run) for run in runs]
    names = dict.fromkeys(name for settings in flat for name in settings)
    kept: Columns = {}
    for name in sorted(names, key=_place):
        values = [settings.get(name) or _inherited(name, settings) for settings in flat]
        known = {v for v, own in zip(values, flat, strict=True) if _tells(name, own)}
        if len(known) > 1 and not _INCIDENTAL.search(name) and not _repeats(name, values, kept):
            kept[name] = values
    short = {name: _GROUP.sub(r"used.\2 of \1", name).partition(".")[2] for name in kept}
    uses = Counter(short.values())
    return {name if uses[short[name]] > 1 else short[name]: kept[name] for name in kept}


def _flattened(run: Run) -> dict[str, str]:
    """Return the settings by their full names, and ``on`` under the name of each callback."""
    flat = {
        f"{group}.{name}": v for group, rows in run.settings.items() for name, v in rows.items()
    }
    callbacks = (name.partition(".")[0] for name in run.settings.get("callbacks", ()))
    return flat | {f"callbacks.{name}": "on" for name in callbacks}


def _place(name: str) -> tuple[bool, bool, bool]:
    """Put first what was used, then what was given, and last what merely watches."""
    return name.startswith("callbacks."), bool(_GROUP.match(name)), not name.startswith(f"{USED}.")


def _inherited(name: str, settings: dict[str, str]) -> str:
    """A parameter group records only the values that are not its optimizer's."""
    group = _GROUP.match(name)
    has_group = group and any(other.startswith(name[: group.start(2)]) for other in settings)
    return settings.get(f"{USED}.{group[2]}", UNSET) if group and has_group else UNSET


def _tells(name: str, settings: dict[str, str]) -> bool:
    """Say whether a run's value, or its lack of one, is a difference in this very setting."""
    group, _, rest = name.partition(".")
    if group == "callbacks" and "." in rest:
        return f"callbacks.{rest.partition('.')[0]}" in settings
    # A run that recorded nothing of what it used does not differ in all of that.
    return group not in (USED, "callbacks") or f"{USED}.model" in settings or name in settings


def _repeats(name: str, values: list[str], kept: Columns) -> bool:
    def word(name: str) -> str:
        last = name.rpartition(".")[2]
        return {"lr": "learning_rate", "seed_everything": "seed"}.get(last, last)

    def follows_from(*others: list[str]) -> bool:
        return len(set(zip(values, *others, strict=True))) == len(set(zip(*others, strict=True)))

    if _GROUP.match(name):  # its values may follow from the optimizer's, or from the run's length
        return follows_from(*without_seeds(kept).values())
    return any(word(name) == word(other) and follows_from(kept[other]) for other in kept)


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
