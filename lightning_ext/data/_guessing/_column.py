"""A table's column, and what its first values look like."""

import re
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from lightning_ext.data._column_names import fold, is_id
from lightning_ext.data._notices import shown
from lightning_ext.data._values import is_flag, is_missing, is_number

_CODE = re.compile(r"[\W\d_TZ]*|[!-~]*\d[!-~]*|https?://\S+")  # a number, date, id or address
_PAIR_NAMES = ({"premise", "hypothesis"}, {"question", "sentence"}, {"query", "passage"})


@dataclass(frozen=True, eq=False)
class Column:
    """A column's position, its name (empty if it has none) and its first non-empty values."""

    index: int
    name: str
    values: list[str]

    def __str__(self) -> str:
        return shown(self.name) if fold(self.name) else f"column {self.index}"

    @property
    def variety(self) -> float:
        """The share of the values that are distinct."""
        return len(set(self.values)) / len(self.values)

    @property
    def length(self) -> float:
        """The values' mean length."""
        return fmean(map(len, self.values))

    @property
    def holds_words(self) -> bool:
        """Whether most values are something other than numbers, dates and ids."""
        return fmean(not _CODE.fullmatch(value) for value in self.values) >= 0.5

    @cached_property
    def holds_sentences(self) -> bool:
        """Whether the values vary, and are several words long."""
        if not self.values or not self.holds_words or len(set(self.values)) < 2:
            return False
        return fmean(v.count(" ") + sum(c >= "\u2e80" for c in v) / 2 for v in self.values) >= 2

    @cached_property
    def flag_share(self) -> float:
        """The share of the values that say yes, no or not known."""
        flags = set(filter(is_flag, set(self.values)))
        return sum(value in flags for value in self.values) / max(len(self.values), 1)

    @property
    def holds_flags(self) -> bool:
        """Whether all of them do."""
        return self.flag_share == 1

    @property
    def holds_numbers(self) -> bool:
        """Whether most values are numbers, and they do not just count the rows."""
        known = [value for value in self.values if not is_missing(value)]
        counting = [[str(start + row) for row in range(len(known))] for start in (0, 1)]
        if is_id(self.name) or (known in counting and not fold(self.name)):
            return False
        return sum(map(is_number, known)) > len(known) / 2

    def pairs_with(self, other: "Column") -> bool:
        """Say whether two columns are plainly the two sides of a pair of texts."""
        if other is self or not (self.holds_sentences and other.holds_sentences):
            return False
        names = {fold(self.name), fold(other.name)}
        stems = {re.sub(r" ?[12]$| (a|b|left|right)$", "", name) for name in names}
        if len(names) == 2 and (len(stems) == 1 or names in _PAIR_NAMES):
            return True
        alike = 0.5 < self.length / other.length < 2 and min(self.variety, other.variety) > 0.3
        return alike and "text" not in names


def mostly_filled(columns: list[Column]) -> list[Column]:
    """Keep the columns that have at least half as many values as the fullest."""
    most = max((len(column.values) for column in columns), default=0)
    return [column for column in columns if len(column.values) >= most / 2]


def flag_of(option: str, columns: list[Column]) -> str:
    """Spell the argument that chooses some columns, for Python and for the command line."""
    names = [column.name if fold(column.name) else column.index for column in columns[:4]]
    more = ", ..." * (len(columns) > 4)
    python, shell = (", ".join(map(spell, names)) + more for spell in (repr, str))
    return f"{option}=[{python}] (--data.{option} '[{shell}]')"
