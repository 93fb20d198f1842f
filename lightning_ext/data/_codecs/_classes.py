"""One class for each example."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import InputError
from lightning_ext.data._codecs._base import Codec
from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import counted, listed, shown
from lightning_ext.text import DataSpec, EncodedTexts, TaskName


class ClassCodec(Codec):
    """Turns a class's name into its index."""

    task: TaskName = "multiclass"

    def is_described(self, spec: DataSpec) -> bool:
        return spec.labels is not None

    def describe(self, known: DataSpec, train: Examples) -> DataSpec:
        return replace(known, labels=_class_names(train))

    def check(self, examples: Examples, spec: DataSpec) -> None:
        class_indices(examples, spec.labels or ())

    def strata(self, examples: Examples) -> Sequence[Hashable]:
        return examples.labels

    def encode(
        self, examples: Examples, spec: DataSpec, tokens: EncodedTexts | None
    ) -> NDArray[Any]:
        indices = class_indices(examples, spec.labels or ())
        return np.fromiter(map(indices.__getitem__, examples.labels), np.int32)


def _class_names(examples: Examples) -> tuple[str, ...]:
    if len(examples.classes) < 2:
        found = (
            f"only one class, {shown(min(examples.classes))}" if examples.classes else "no labels"
        )
        raise InputError(
            f"{examples.source} has {found}, but training needs at least two classes. Add examples "
            "of another, or check that the labels come from the right column."
        )
    return in_order(examples)


def in_order(examples: Examples) -> tuple[str, ...]:
    """Return the classes in a fixed order: the source's own, or whole numbers by their value."""
    if examples.classes.keys() <= set(examples.class_names):
        return tuple(dict.fromkeys(n for n in examples.class_names if n in examples.classes))
    if all(re.fullmatch(r"[-+]?\d{1,18}", name) for name in examples.classes):
        return tuple(sorted(examples.classes, key=lambda name: (int(name), name)))
    return tuple(sorted(examples.classes))


def class_indices(examples: Examples, names: Sequence[str]) -> dict[str, int]:
    """Return the index of each of a model's classes, which must include all of these."""
    indices = _with_aliases({name: index for index, name in enumerate(names)}, examples.class_names)
    unseen = [name for name in examples.classes if name not in indices]
    if unseen:
        by_case = {name.casefold(): name for name in names}
        close = get_close_matches(unseen[0].casefold()[:100], by_case, n=1, cutoff=0.8)
        hint = f" Is {shown(unseen[0])} meant to be {shown(by_case[close[0]])}?" if close else ""
        raise InputError(
            f"{examples.source} has {counted(len(unseen), 'label')} never seen in training: "
            f"{examples.located(unseen)}. The model knows {listed(list(map(shown, names)), 10)}."
            f"{hint} Correct or remove those rows, or train with examples of them."
        )
    return indices


def _with_aliases(indices: dict[str, int], class_names: Sequence[str]) -> dict[str, int]:
    """Let a class go by its name and by its number, whichever of them the model knows."""
    numbered = {str(number): name for number, name in enumerate(class_names)}
    if indices.keys() <= set(class_names) or not indices.keys() <= {"-1", *numbered}:
        return {key: indices[name] for key, name in numbered.items() if name in indices} | indices
    return indices | {name: indices[key] for key, name in numbered.items() if key in indices}
