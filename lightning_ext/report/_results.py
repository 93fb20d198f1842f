"""A stage's results: scores by class, what each class is confused with, and calibration."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from lightning_ext._core import baselines, logged_keys as keys
from lightning_ext.report._calibration import coverage_chart, reliability_chart
from lightning_ext.report._names import loss_names
from lightning_ext.report._run import Run
from lightning_ext.report._summaries import Record
from lightning_ext.report._tables import MOST_ROWS, Table, table_of
from lightning_ext.report._text import distinct_labels, figure, shortened

_STAGES = {keys.TEST: "Test", keys.VAL: "Validation"}
_PARTS = {keys.PER_ENTITY: "entity type", keys.PER_CLASS: "class", keys.PER_COLUMN: "column"}
_MISTAKES = (keys.MISTAKES, keys.CLASS_MISTAKES)
_KINDS = (*_PARTS, *_MISTAKES, keys.CONFUSION, keys.RELIABILITY, keys.COVERAGE)
RESULT = re.compile(
    rf"({'|'.join(_STAGES)})/(?:(.+)/)?({'|'.join(_KINDS)}|{keys.CONFUSION_PICTURE})"
    rf"(?:{keys.LOADER_SUFFIX}(\d+))?"
)
_SHARES = ("precision", "recall", "f1", "probability")
_NAMES_A_CLASS = ("label", "predicted", "column")
_PREFIX = re.compile("^(not |[BIESLU]-)")  # of a label that is absent, or of an entity's tag
_MATRIX_CLASSES, _CONFUSIONS, _EXAMPLES = 25, 6, 5

_Pairs = Counter[tuple[str, str]]


def results(run: Run) -> list[dict[str, Any]]:
    """Return a section for each stage, and for each of its loaders and losses that has tables.

    Validation's are those of the marked checkpoint if it has any, as the headline figures are.
    """
    sections: dict[tuple[str, str, str], dict[str, Record]] = defaultdict(dict)
    for name, tables in run.summaries.tables.items():
        if match := RESULT.fullmatch(name):
            stage, of, kind, loader = match.groups("")
            marked = run.checkpoint.step if run.checkpoint and stage == keys.VAL else None
            table = ([table for table in tables if table["step"] == marked] or tables)[-1]
            if table["rows"]:
                sections[stage, of, loader][kind] = table
    shown = []
    for (stage, of, loader), found in sorted(sections.items()):
        step = max(table["step"] for table in found.values())
        title = ", ".join(
            filter(None, [f"{_STAGES[stage]} results", of, loader and f"loader {loader}"])
        )
        section = {"title": title, "stage": stage, "step": step}
        is_dead = _is_dead(run, stage, step)
        shown.append(section | ({"dead": True} if is_dead else _contents(found, step)))
    return shown


def _is_dead(run: Run, stage: str, step: int) -> bool:
    losses = [run.scalars[name].finite() for name in loss_names(run.scalars, stage)]
    is_sound = any(step in loss.steps for loss in losses) or (stage == keys.TEST and not losses)
    return run.faults.is_dead_at(step) and not is_sound


def _contents(found: dict[str, Record], step: int) -> dict[str, Any]:
    # A later run with no mistakes logs an empty table, so an older one must not stand in.
    found = {kind: table for kind, table in found.items() if table["step"] == step}
    pairs: _Pairs = Counter()
    if (confusion := found.get(keys.CONFUSION)) and len(confusion["columns"]) == 3:
        for label, predicted, count in confusion["rows"]:
            pairs[str(label), str(predicted)] += (
                round(count) if isinstance(count, int | float) else 0
            )
    mistakes = found.get(keys.MISTAKES)
    parts = []
    for kind, noun in _PARTS.items():
        if kind in found:
            table, names = _worst_first(found[kind])
            details = _details(names, pairs, [found[key] for key in _MISTAKES if key in found])
            parts.append({"noun": noun, "table": table, "details": details})
    classes = [str(row[0]) for row in found.get(keys.PER_CLASS, {"rows": []})["rows"]]
    charts = (
        reliability_chart(found.get(keys.RELIABILITY)),
        coverage_chart(found.get(keys.COVERAGE)),
    )
    return {
        "parts": parts,
        "matrix": pairs and _matrix(pairs, classes),
        "mistakes": mistakes and table_of(mistakes["columns"], mistakes["rows"], shares=_SHARES),
        "charts": [chart for chart in charts if chart],
    }


def _worst_first(record: Record) -> tuple[Table, list[str]]:
    """Return the sorted table, which shows what it is sorted by, and the names of its rows."""
    columns, error = list(record["columns"]), keys.MAE
    named = [(dict(zip(columns, row, strict=False)), row) for row in record["rows"]]
    if error in columns and keys.CONSTANT_PREFIX + error in columns:
        named = [(cells, [*row, baselines.relative_error(cells)]) for cells, row in named]
        columns.append(error := f"{error} / constant")
    rows = [row for _, row in sorted(named, key=lambda pair: baselines.worst_first(pair[0]))]
    by = next((name for name in ("f1", error) if name in columns), None)
    order = None if by is None else (columns.index(by), by != "f1")
    return table_of(columns, rows, order, _SHARES), [str(row[0]) for row in rows]


def _details(names: list[str], pairs: _Pairs, mistakes: list[Record]) -> list[dict[str, Any]]:
    """Return what each was mistaken for, what was mistaken for it, and examples of both."""
    known = set(names)
    missed: dict[str, Counter[str]] = defaultdict(Counter)
    wrong: dict[str, Counter[str]] = defaultdict(Counter)
    for tags, count in pairs.items():
        label, predicted = (_class_of(tag, known) for tag in tags)
        if label != predicted:
            missed[label][shortened(predicted, 100)] += count
            wrong[predicted][shortened(label, 100)] += count
    examples: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for column in _NAMES_A_CLASS:
        for table in (table for table in mistakes if column in table["columns"]):
            for row in table["rows"]:
                cells = dict(zip(table["columns"], row, strict=False))
                examples[_class_of(str(cells.get(column)), known)].append(_example(cells))
    return [
        {
            "missed": _commonest(missed[name]),
            "wrong": _commonest(wrong[name]),
            "examples": list(dict.fromkeys(examples[name]))[:_EXAMPLES],
        }
        for name in names[:MOST_ROWS]
    ]


def _example(cells: dict[str, Any]) -> tuple[str, str]:
    """Return a mistake's input, and the rest of its row in words."""
    (_, given), *others = cells.items()
    facts = " · ".join(f"{name}: {figure(cell)}" for name, cell in others)
    return shortened(figure(given), 300), shortened(facts, 300)


def _class_of(name: str, known: Collection[str]) -> str:
    return name if name in known else _PREFIX.sub("", name)


def _commonest(counts: Counter[str]) -> list[tuple[str, int]]:
    ranked = counts.most_common()
    if len(rest := ranked[_CONFUSIONS:]) < 2:
        return ranked
    return [*ranked[:_CONFUSIONS], (f"{len(rest)} others", sum(count for _, count in rest))]


def _matrix(pairs: _Pairs, classes: list[str]) -> dict[str, Any]:
    """Return the classes with the lowest F1, with one row and one column for all the others."""
    errors: Counter[str] = Counter()
    for (label, predicted), count in pairs.items():
        if label != predicted:
            errors.update({label: count, predicted: count})
    classes = list(dict.fromkeys([*classes, *sorted({name for pair in pairs for name in pair})]))

    def f1(name: str) -> tuple[float, int]:
        hits = 2 * pairs[name, name]
        return hits / (hits + errors[name]) if errors[name] else 1, -errors[name]

    worst = set(sorted(classes, key=f1)[:_MATRIX_CLASSES])
    shown = [name for name in classes if name in worst]
    place, hidden = {name: index for index, name in enumerate(shown)}, len(classes) - len(shown)
    names = shown + [f"{hidden:,} other classes"] * bool(hidden)
    counts = [[0] * len(names) for _ in names]
    for (label, predicted), count in pairs.items():
        if label in place or label != predicted:  # so the last cell holds mistakes alone
            counts[place.get(label, -1)][place.get(predicted, -1)] += count
    totals = [sum(row) for row in counts[: len(shown)]]
    totals += [pairs.total() - sum(totals)] * bool(hidden)
    labels = distinct_labels(names, 34)
    return {"names": names, "labels": labels, "counts": counts, "totals": totals, "hidden": hidden}
