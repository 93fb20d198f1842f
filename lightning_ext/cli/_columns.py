"""The columns that ``--keep_columns`` and ``--top_k`` put beside a task's own."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from lightning_ext._core import InputError, check_count

TopK = int | Literal["all"] | None


def check_top_k(top_k: TopK, model: Any) -> None:
    """Refuse the flag for a model that has no classes to rank for a row."""
    if top_k is None:
        return
    if top_k != "all":
        check_count("--top_k", top_k)
    if model._task.name not in ("multiclass", "multilabel"):
        raise InputError(
            f"--top_k ranks the classes of each row, which a {type(model).__name__} does not "
            "give. Leave it out."
        )


def ranking_columns(task: Any, top_k: TopK) -> list[str]:
    """Return the names of the cells that `ranking` gives."""
    if top_k is None or (top_k, task.name) == ("all", "multilabel"):  # which has them anyway
        return []
    if top_k == "all":
        return [f"probability_{label}" for label in task.labels]
    places = range(1, min(top_k, len(task.labels)) + 1)
    return [f"top_{place}_{part}" for place in places for part in ("label", "probability")]


def ranking(task: Any, output: Tensor, top_k: TopK) -> list[list[Any]]:
    """Return each row's probabilities, or its likeliest labels, each followed by its own."""
    if top_k is None or not ranking_columns(task, top_k):
        return [[]] * len(output)
    probabilities = task.probabilities(output.float()).cpu()
    if top_k == "all":
        return [[round(value, 6) for value in row] for row in probabilities.tolist()]
    ordered = probabilities.sort(descending=True, stable=True)  # ties fall as they do for `label`
    return [
        [cell for p, at in zip(*row, strict=True) for cell in (task.labels[at], round(p, 6))]
        for row in zip(*(part[:, :top_k].tolist() for part in ordered), strict=True)
    ]


def joined_columns(task: Any, kept: Sequence[str], own: Sequence[str], top_k: TopK) -> list[str]:
    """Return all columns' names, each once. A regressor's estimate makes way for an input."""
    estimates = len(task.labels) if task.name == "regression" else 0
    fixed = len(own) - estimates
    columns = [*kept, *own[:fixed], *ranking_columns(task, top_k)]
    for name in kept:
        if kept.count(name) > 1:
            raise InputError(f"--keep_columns names {name!r} twice. Name each column once.")
        if columns.count(name) > 1:
            raise InputError(
                f"--keep_columns has {name!r}, but predict writes a column of that name itself. "
                "Leave it out, or rename it in the input."
            )
    for name in own[fixed:]:
        free = name
        while free in columns or (free != name and free in own):
            free = f"predicted_{free}"
        columns.append(free)
    return columns
