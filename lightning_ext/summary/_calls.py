"""The functions that a model calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ext._core import InputError, check_choice, check_count
from lightning_ext.stats import (
    SCALES,
    STATISTICS,
    Scale,
    Statistic,
    check_statistics,
    total_and_count,
)
from lightning_ext.summary._recorder import DEFAULT_COLLECTION, recorders, recordings

Value = Tensor | float | Callable[[], Tensor | float]


def scalar(
    name: str, value: Value, mask: Tensor | None = None, *, collection: str = DEFAULT_COLLECTION
) -> None:
    """Record the mean of a value's elements, over all of a step's calls and all ranks.

    Args:
        name: The key to log.
        value: A number, a tensor of any shape, or a function that returns one.
        mask: True for the elements to keep, aligned with the leading dimensions.
        collection: Which ``SummaryCollector`` logs it.

    Example:
        >>> import torch
        >>> from lightning_ext import summary
        >>> summary.scalar("gate/mean", torch.rand(8, 4))
    """
    if wanted := recordings(collection):
        terms = total_and_count(_numbers(name, value), mask)
        for recording in wanted:
            recording.scalars[name].append(terms)


def moving_average(
    name: str, value: Value, mask: Tensor | None = None, *, collection: str = DEFAULT_COLLECTION
) -> None:
    """Record a value on every step, and log its moving average. Arguments are ``scalar``'s.

    The collector's ``decay`` or ``window`` sets the smoothing.

    Example:
        >>> import torch
        >>> from lightning_ext import summary
        >>> summary.moving_average("gate/mean_avg", torch.rand(8, 4))
    """
    if wanted := recorders(collection):
        total, count = total_and_count(_numbers(name, value), mask)
        for recorder in wanted:
            recorder.averages.note(name, recorder.step, total, count)


def histogram(
    name: str,
    value: Value,
    mask: Tensor | None = None,
    *,
    bins: int = 64,
    scale: Scale = "linear",
    collection: str = DEFAULT_COLLECTION,
) -> None:
    """Record the distribution of a tensor's elements, over all of a step's calls and all ranks.

    Args:
        name: The key to log.
        value: A tensor of any shape, or a function that returns one.
        mask: True for the elements to keep, aligned with the leading dimensions.
        bins: The number of bins.
        scale: ``"log"`` bins ``log10(abs(x))``.
        collection: Which ``SummaryCollector`` logs it.

    Example:
        >>> import torch
        >>> from lightning_ext import summary
        >>> summary.histogram("gate/values", torch.rand(8, 4), collection="heavy")
    """
    if wanted := recordings(collection):
        bins = check_count("bins", bins)
        check_choice("scale", scale, SCALES)
        tensor = torch.as_tensor(_numbers(name, value))
        for recording in wanted:
            recording.histograms[bins, scale].add(name, tensor, mask)


def statistics(
    name: str,
    value: Value,
    mask: Tensor | None = None,
    *,
    which: Sequence[Statistic] = STATISTICS,
    collection: str = DEFAULT_COLLECTION,
) -> None:
    """Record statistics of a tensor's elements, as the scalars ``<name>/<statistic>``.

    Args:
        name: The start of the keys to log.
        value: A tensor of any shape, or a function that returns one.
        mask: True for the elements to keep, aligned with the leading dimensions.
        which: Any of ``mean``, ``rms``, ``norm``, ``min`` and ``max``, which are taken over the
            finite elements, and ``zero_share``, ``nan_count`` and ``inf_count``.
        collection: Which ``SummaryCollector`` logs it.

    Example:
        >>> import torch
        >>> from lightning_ext import summary
        >>> summary.statistics("gate", torch.rand(8, 4), which=["rms", "zero_share"])
    """
    if wanted := recordings(collection):
        chosen = check_statistics("which", which)
        tensor = torch.as_tensor(_numbers(name, value))
        for recording in wanted:
            recording.statistics[chosen].add(name, tensor, mask)


def image(name: str, picture: Any, *, collection: str = DEFAULT_COLLECTION) -> None:
    """Record a picture, in any form that ``Writer.image`` takes, or a function that returns one.

    A step's tensors of one shape become a grid. Otherwise its last picture is the one logged.

    Example:
        >>> import torch
        >>> from lightning_ext import summary
        >>> summary.image("attention", torch.rand(16, 16))
    """
    if wanted := recordings(collection):
        picture = _evaluated(name, picture)
        if isinstance(picture, np.ndarray):
            picture = torch.from_numpy(picture.copy())
        elif isinstance(picture, Tensor):
            picture = picture.detach().clone()
        for recording in wanted:
            recording.images[name].append(picture)


def text(
    name: str, value: str | Callable[[], str], *, collection: str = DEFAULT_COLLECTION
) -> None:
    """Record a text, or a function that returns one. All of a step's texts are logged.

    Example:
        >>> from lightning_ext import summary
        >>> summary.text("sample", lambda: "A text that is costly to generate")
    """
    if wanted := recordings(collection):
        entry = name, str(_evaluated(name, value))
        for recording in wanted:
            recording.texts.append(entry)


def _evaluated(name: str, value: Any) -> Any:
    if not isinstance(name, str) or not name:
        raise InputError(
            f"A summary's first argument is its name, a non-empty string, but it is {name!r:.60}."
        )
    if not callable(value):
        return value
    with torch.no_grad():
        return value()


def _numbers(name: str, value: Any) -> Tensor | float:
    value = _evaluated(name, value)
    if isinstance(value, Tensor | int | float):
        return value
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The summary {name!r} was given a {type(value).__name__}, but needs a number or a "
            "tensor. For words, call summary.text."
        ) from None
