"""From each word's probabilities to entities, and from those to a valid sequence of tags."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext.text import OUTSIDE, Span, Tag, spans, tags_of

Array = NDArray[Any]

_LEAST_PROBABILITY = 0.3  # a guess raises F1 if its chance is over half of that F1


class TagDecoder:
    """Decodes one sentence at a time, from its probabilities ``[words, classes]``.

    For each type, the words are read as a Markov chain with those marginals, in which an entity
    goes on wherever the tags of both neighbours allow it. That gives each span a probability.

    Args:
        tags: What each class means.
        scheme: With ``None``, each word gets its likeliest tag, in whatever order they come.
    """

    def __init__(self, tags: Sequence[Tag], scheme: str | None) -> None:
        self.tags, self._scheme = tags, scheme
        self.types = sorted({tag.type for tag in tags if tag != OUTSIDE})
        self._classes = {tag: index for index, tag in enumerate(tags)}
        self._in_type, self._may_go_on, self._may_continue = (
            np.array([[t.type == kind and t.role in roles for kind in self.types] for t in tags])
            for roles in ("BIES", "BI", "IE")
        )

    def classes(self, probabilities: Array) -> list[int]:
        """Return the tags of the likeliest spans that are likely enough, and do not overlap."""
        likeliest = [int(index) for index in probabilities.argmax(1)]
        if self._scheme is None or probabilities.shape[1] != len(self.tags):
            return likeliest
        chosen, free = [], [True] * len(likeliest)
        for span, _ in sorted(self._candidates(probabilities), key=lambda found: -found[1]):
            size = span.stop - span.start
            tags = tags_of([Span(span.type, 0, size)], size, self._scheme)
            if all(free[span.start : span.stop]) and self._classes.keys() >= set(tags):
                chosen.append(span)
                free[span.start : span.stop] = [False] * size
        if OUTSIDE not in self._classes:  # every word is in some span, as in word segmentation
            types = (probabilities @ self._in_type).argmax(1)
            chosen += [
                Span(self.types[types[at]], at, at + 1) for at in range(len(free)) if free[at]
            ]
        tags = tags_of(chosen, len(likeliest), self._scheme)
        return [self._classes.get(tag, own) for tag, own in zip(tags, likeliest, strict=True)]

    def entities(self, probabilities: Array, classes: Sequence[int]) -> list[tuple[Span, float]]:
        """Return the entities that ``classes`` mark, with the chance of just that span and type."""
        starts, goes_on = self._chain(probabilities)
        scored = []
        for span in spans(self.tags[index] for index in classes):
            kind = self.types.index(span.type)
            *inner, last = goes_on[span.start : span.stop, kind]
            scored.append((span, float(starts[span.start, kind] * np.prod(inner) * (1 - last))))
        return scored

    def _candidates(self, probabilities: Array) -> Iterator[tuple[Span, float]]:
        starts, goes_on = self._chain(probabilities)
        for start, kind in np.argwhere(starts > _LEAST_PROBABILITY).tolist():
            reached, stop = starts[start, kind], start
            while reached > _LEAST_PROBABILITY:
                further, stop = reached * goes_on[stop, kind], stop + 1
                if reached - further > _LEAST_PROBABILITY:
                    yield Span(self.types[kind], start, stop), reached - further
                reached = further

    def _chain(self, probabilities: Array) -> tuple[Array, Array]:
        """Return, ``[words, types]``, the chance that an entity starts, and that one goes on."""
        wide = probabilities.astype(np.float64)
        inside = (wide @ self._in_type).clip(max=1)
        links = np.zeros((len(wide) + 1, len(self.types)))  # with the word before
        links[1:-1] = np.minimum(wide[:-1] @ self._may_go_on, wide[1:] @ self._may_continue)
        return (inside - links[:-1]).clip(0), (links[1:] / inside.clip(1e-30)).clip(max=1)
