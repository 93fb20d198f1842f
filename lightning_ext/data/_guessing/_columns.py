"""Which column holds the text and which the label: as told, by name, or by what is in them."""

import re
from dataclasses import dataclass
from statistics import mean

from lightning_ext._core import InputError
from lightning_ext.data._column_names import LABEL_NAMES, TEXT_NAMES, fold
from lightning_ext.data._notices import listed, shown
from lightning_ext.data._options import TableOptions, position

_CODE = re.compile(r"[\W\d_TZ]*|[!-~]*\d[!-~]*|https?://\S+")  # a number, date, id or address


@dataclass(frozen=True)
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
        return mean(map(len, self.values))

    @property
    def holds_words(self) -> bool:
        """Whether most values are something other than numbers, dates and ids."""
        return mean(not _CODE.fullmatch(value) for value in self.values) >= 0.5


def choose_columns(
    columns: list[Column], source: str, options: TableOptions, *, labelled: bool
) -> tuple[Column, Column | None]:
    """Return the text's column, and the label's if the table is ``labelled``."""
    used = [column for column in columns if column.values or fold(column.name)]
    if not labelled and len(used) == 1:
        return used[0], None
    choice = _Choice(columns, used, source)
    text = choice.given("text_column", options.text_column)
    label = choice.given("label_column", options.label_column) if labelled else None
    if text is label is not None:
        raise InputError(
            f"{source}: text_column and label_column are both {text}, but must be two columns. "
            f"{choice.found}"
        )
    text = text or choice.named("text_column", options.likely_text, TEXT_NAMES, label)
    if labelled:
        label = label or choice.named("label_column", options.likely_label, LABEL_NAMES, text)
    text = text or choice.only("text_column", _could_be_text(choice.rest(label), len(used) == 2))
    if labelled:
        label = label or choice.only("label_column", _could_be_label(choice.rest(text)))
    return text, label


@dataclass(frozen=True)
class _Choice:
    columns: list[Column]
    used: list[Column]
    source: str

    @property
    def found(self) -> str:
        described = [
            f"{column}"
            if fold(column.name)
            else f"{column.index} (no name; starts with {shown(column.values[0], 25)})"
            for column in self.used
        ]
        return f"Its columns are {listed(described, most=30)}."

    def given(self, option: str, wanted: str | int | None) -> Column | None:
        if wanted is None:
            return None
        matches = [c for c in self.columns if c.name == wanted]
        matches = matches or [c for c in self.columns if fold(c.name) == fold(wanted) != ""]
        index = position(wanted)
        if index is not None and (isinstance(wanted, int) or not matches):
            matches = (
                [self.columns[index]] if -len(self.columns) <= index < len(self.columns) else []
            )
        if not matches:
            raise InputError(
                f"{self.source} has no column {wanted!r}. {self.found} Set {option} to one of them."
            )
        return self.only(option, matches)

    def named(
        self, option: str, likely: str | None, usual: tuple[set[str], ...], taken: Column | None
    ) -> Column | None:
        own, others = usual
        # A mostly empty column named "comment" holds someone's notes, not the texts.
        full = mostly_filled(self.used)
        earlier = {fold(likely or "")} - {""}
        for names, among in (earlier, self.used), (own, self.used), (others, full):
            matches = [c for c in among if c is not taken and fold(c.name) in names]
            if matches:
                return self.only(option, [c for c in matches if c.values] or matches[:1])
        return None

    def rest(self, taken: Column | None) -> list[Column]:
        """Return the other columns, without stray ones: unnamed among named, or mostly empty."""
        rest = [column for column in self.used if column is not taken and column.values]
        named = [column for column in rest if fold(column.name)]
        return mostly_filled(named or rest)

    def only(self, option: str, candidates: list[Column]) -> Column:
        role = option.removesuffix("_column")
        if not candidates:
            hint = " If its cells were not told apart, set delimiter, which may be space."
            split = hint * (len(self.used) == 1)
            raise InputError(
                f"{self.source} has no column that looks like the {role}. {self.found} Add one, "
                f"or set {option}.{split}"
            )
        if len(candidates) > 1:
            described = [f"{c} (position {c.index})" if fold(c.name) else c for c in candidates]
            raise InputError(
                f"{self.source} has several columns that could be the {role}: "
                f"{listed(described, most=30)}. Set {option} to the right one's name or position."
            )
        return candidates[0]


def mostly_filled(columns: list[Column]) -> list[Column]:
    """Keep the columns that have at least half as many values as the fullest."""
    most = max((len(column.values) for column in columns), default=0)
    return [column for column in columns if len(column.values) >= most / 2]


def _could_be_text(columns: list[Column], only_pair: bool) -> list[Column]:
    """Keep the columns of words that no other clearly outdoes in variety or length.

    Codes and numbers are taken for the text only in a table of two columns, where nothing else is.
    """
    columns = [column for column in columns if column.holds_words] or (columns if only_pair else [])
    most = max((column.variety for column in columns), default=0)
    columns = [column for column in columns if column.variety > 0.7 * most]
    longest = max((column.length for column in columns), default=0)
    return [c for c in columns if c.length > 0.7 * longest or c.length > 25]


def _could_be_label(columns: list[Column]) -> list[Column]:
    """Keep the columns whose values repeat. In a very short table, none may."""
    columns = [column for column in columns if fold(column.name) not in ("id", "index")]
    return [column for column in columns if column.variety <= 0.8] or columns
