"""Token ids as bytes, which join and slice far faster than lists do."""

from array import array
from collections.abc import Iterable
from typing import Any

ID_SIZE = array("i").itemsize

_MOST_WORDS, _LONGEST_WORD = 100_000, 40


def packed(ids: Iterable[int]) -> bytes:
    """Return ids as NumPy's int32 holds them."""
    return array("i", ids).tobytes()


class WordIds(dict[str, bytes]):
    """The packed ids of the words met so far, for a tokenizer that never looks across a space.

    Most words of a text have come before, and a look-up costs a hundredth of encoding one.
    """

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self._backend = backend

    def __missing__(self, word: str) -> bytes:
        ids = packed(self._backend.encode(word, add_special_tokens=False).ids)
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = ids
        return ids

    def of_text(self, text: str) -> bytes:
        """Return a text's packed ids."""
        return b"".join(map(self.__getitem__, text.split(" ")))
