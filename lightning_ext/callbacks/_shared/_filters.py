"""``include`` and ``exclude``: lists of shell-style patterns over names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ext._core import InputError


def check_patterns(argument: str, patterns: Sequence[str] | None) -> list[str]:
    """Return the patterns as a list. A lone string is one pattern, not one for each letter."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} holds {pattern!r}, but must hold only strings.")
    return listed


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Say whether any pattern matches the whole name. A name always matches itself."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class NameFilter:
    """Lets through the names that ``include`` matches (all, if it is empty) and ``exclude`` not.

    Example:
        >>> wanted = NameFilter(include=["encoder.*"], exclude=["*.bias"])
        >>> [wanted(name) for name in ["encoder.weight", "encoder.bias", "head.weight"]]
        [True, False, False]
    """

    def __init__(self, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self.include = check_patterns("include", include)
        self.exclude = check_patterns("exclude", exclude)

    def __call__(self, *names: str) -> bool:
        """Say whether a thing, which may go by several names, passes."""
        included = not self.include or any(matches(name, self.include) for name in names)
        return included and not (self.exclude and any(matches(n, self.exclude) for n in names))

    def warn_unmatched(self, owner: str, names: Sequence[str]) -> None:
        """Warn about the ``include`` patterns that match none of ``names``."""
        unmatched = [p for p in self.include if not any(matches(name, [p]) for name in names)]
        if unmatched:
            rank_zero_warn(
                f"{owner}: include has {', '.join(map(repr, unmatched))}, which matches nothing. "
                f"A pattern must match a whole name, such as {list(names[:3])}; * matches any text."
            )
