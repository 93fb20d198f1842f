"""Where to cut a sentence that is too long, so that every word is kept."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

Piece = tuple[int, slice]  # a sentence's index, and which of its words

_FULL_STOPS = tuple(".!?\u3002\u0964\u061f")


def cut_words(words: Sequence[str], sizes: Sequence[int], room: int) -> list[slice]:
    """Cut words into runs whose ``sizes`` add up to at most ``room``, or that are a single word.

    A run ends at a full stop if its second half has one, where least context is lost.

    Example:
        >>> words = "Ana sings . Bob runs home".split()
        >>> [" ".join(words[run]) for run in cut_words(words, [1] * 6, room=4)]
        ['Ana sings .', 'Bob runs home']
    """
    before = [0, *accumulate(sizes)]
    runs, start = [], 0
    while start < len(words):
        stop = max(bisect_right(before, before[start] + room) - 1, start + 1)
        if stop < len(words):
            ends = range(stop, (start + stop) // 2, -1)
            stop = next((end for end in ends if words[end - 1] in _FULL_STOPS), stop)
        runs.append(slice(start, stop))
        start = stop
    return runs
