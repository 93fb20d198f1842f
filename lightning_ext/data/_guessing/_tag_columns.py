"""In a file of one word a line: which columns hold the word and the tag, and what the header is."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold
from lightning_ext.data._notices import counted, shown, warn

Line = tuple[int, list[str]]  # its number, and its cells

CONLL_U_WIDTH = 10
_WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")
_TAG_NAMES = (  # in the order of preference
    *("tag", "tags", "label", "labels", "ner", "ner tag", "ner tags", "ne", "bio", "iob", "entity"),
    *("class", "upos", "pos", "pos tag", "pos tags"),
)
_SPAN_TAG = re.compile(r"[OBI]|[BIESLUM][-_]\S+")


@dataclass(frozen=True)
class TagOptions:
    """What is known beforehand: the user's options, and the tags that were trained on."""

    text_column: int | None = None
    label_column: int | None = None
    encoding: str | None = None
    tags: Collection[str] = ()


@dataclass(frozen=True)
class TagColumns:
    """Where a file's words and tags are.

    Attributes:
        width: How many cells a line has.
        word: The word's position among them.
        tag: The tag's.
        numbered: Whether the first cell numbers the words.
        header: The cells of the line that names the columns, if one does.
        tags: Those that were seen, here or in training.
    """

    width: int
    word: int
    tag: int
    numbered: bool
    header: list[str] | None
    tags: frozenset[str]


def is_tag(cell: str, known: Collection[str]) -> bool:
    """Say whether a cell is certainly a tag: a known one, or one such as ``B-person``."""
    return cell in known or bool(_SPAN_TAG.fullmatch(cell))


def has_columns(lines: list[Line], name: str, options: TagOptions, *, marked: bool) -> bool:
    """Tell a file to tag that has one word a line from one that has a sentence a line.

    Args:
        lines: The first that are neither blank nor possibly comments.
        name: The file's.
        options: What is known beforehand.
        marked: Whether the file opens as no plain text does: with tabs, or a comment.
    """
    width, rows = _usual_rows(lines)
    columns, even = list(zip(*rows, strict=True)), len(rows) / len(lines)
    if width == 1:
        return even >= 0.8
    if even >= 0.5 and any(_holds_tags(column, options.tags) for column in columns):
        return True
    if even < 0.8 or any(mean(" " in cell for cell in column) > 0.5 for column in columns):
        return False
    if marked or len(rows) == 1:
        return marked
    grouped = len({min(b - a, 2) for (a, _), (b, _) in pairwise(lines)}) > 1
    codes = list(map(_holds_codes, columns))
    coded = (any(codes) and not all(codes)) or _counts_up(columns[0], width)
    if _names_columns(rows[0]) or (grouped and coded):
        return True
    if (grouped or coded) and options.text_column is None:
        warn(
            f"{name} has {width} cells on each of {len(rows):,} lines from line {lines[0][0]}, so "
            "they were read as a word and its annotations. If that is right, set text_column. If "
            "each line is a sentence, give it as the 'text' of a record in JSON Lines."
        )
    return grouped or coded


def _holds_tags(column: Sequence[str], known: Collection[str]) -> bool:
    """Ask for an ``O`` or for known tags, as words such as I and E-mail have a tag's form too."""
    lettered = (cell for cell in column if any(map(str.isalnum, cell)))  # "." may be a tag too
    certain = "O" in column or sum(cell in known for cell in lettered) > 1
    return certain and _share_of_tags(column, known) > 0.6


def _holds_codes(column: Sequence[str]) -> bool:
    """Say whether a column is like one of parts of speech: in capitals, and not only marks."""
    capitals = all(cell == cell.upper() or is_tag(cell, ()) for cell in column)
    return capitals and any(re.search(r"[A-Z].|_", cell) for cell in column)


def choose_tag_columns(
    lines: list[Line], name: str, options: TagOptions, *, labelled: bool
) -> TagColumns:
    """Judge a file by its first lines, leaving out those that are blank or may be comments."""
    width, rows = _usual_rows(lines)
    header = _header(lines[0], rows, name, options.tags)
    rows = [row for row in rows if row != header] or rows
    columns = list(zip(*rows, strict=True))
    numbered = width > 2 and all(cell[:1].isdigit() for cell in columns[0])
    numbered = numbered or (not labelled and _counts_up(columns[0], width))

    guess = _guess(columns, header or [], numbered, options.tags)
    word, tag = options.text_column, options.label_column if labelled else None
    if width == 1 and not labelled:
        word = 0  # the training file's columns say nothing of a bare list of words
    if word is None and tag is None and not header:
        _report_varied_tags(columns, *guess, name, options.tags)
    if word is None:
        word = guess[1] if tag is not None and tag % width == guess[0] else guess[0]
    if tag is None:
        tag = guess[0] if word % width == guess[1] else guess[1]
    used = [word, tag] if labelled else [word]
    if len({at % width for at in used if -width <= at < width}) < len(used):
        raise InputError(
            f"{name} has {counted(width, 'column')}, as in {shown(rows[0], 80)}, but "
            f"{counted(len(used), 'column')} at {used} should hold each word"
            f"{' and its tag' * labelled}. Separate columns by tabs or spaces, or set text_column "
            "and label_column to positions counted from 0."
        )
    tags = frozenset({*options.tags, *columns[tag]})
    return TagColumns(width, word % width, tag % width, numbered, header, tags)


def _usual_rows(lines: list[Line]) -> tuple[int, list[list[str]]]:
    width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
    return width, [cells for _, cells in lines if len(cells) == width]


def _counts_up(column: Sequence[str], width: int) -> bool:
    """Say whether a column numbers the words of each sentence."""
    numbers = [int(cell) for cell in column if cell.isdecimal() and len(cell) < 10]
    in_order = all(b == a + 1 or b <= 1 for a, b in pairwise(numbers))
    return width > 1 and len(set(numbers)) > 1 and len(numbers) >= 0.8 * len(column) and in_order


def _share_of_tags(column: Sequence[str], known: Collection[str]) -> float:
    return mean(is_tag(cell, known) for cell in column)


def _named(header: list[str], names: Sequence[str]) -> int | None:
    folded = list(map(fold, header))
    return next((folded.index(name) for name in names if name in folded), None)


def _names_columns(row: list[str]) -> bool:
    return _named(row, _WORD_NAMES) is not None and _named(row, _TAG_NAMES) is not None


def _header(
    first: Line, rows: list[list[str]], name: str, known: Collection[str]
) -> list[str] | None:
    """Return the first line if it has the usual names, or is no tagged word as all others are."""
    number, cells = first
    below = [row for row in rows if row != cells]
    if cells is not rows[0] or len(cells) == 1 or not below:
        return None
    columns = list(zip(cells, zip(*below, strict=True), strict=True))
    if _names_columns(cells):
        cell, column = columns[_named(cells, _TAG_NAMES) or 0]
        return None if cell in column or cell in known else cells
    if any(
        cell in column or is_tag(cell.upper(), known) or cell in known for cell, column in columns
    ):
        return None
    if any(_share_of_tags(column, ()) == 1 and max(map(len, column)) > 1 for _, column in columns):
        warn(
            f"{name}, line {number}: {shown(cells, 80)} was read as the header. If it is a word, "
            "give it a tag like the others."
        )
        return cells
    return None


def _guess(
    columns: list[tuple[str, ...]], header: list[str], numbered: bool, known: Collection[str]
) -> tuple[int, int]:
    """Return the positions of the word and the tag."""
    first, last = int(numbered), len(columns) - 1
    word, tag = _named(header, _WORD_NAMES), _named(header, _TAG_NAMES)
    if word is not None and tag is not None:
        return word, tag
    if numbered and len(columns) == CONLL_U_WIDTH:
        return 1, 3
    if first == last:
        return first, last
    tags_first, tags_last = (_share_of_tags(columns[at], known) for at in (first, last))
    kinds_first, kinds_last = (len(set(columns[at])) for at in (first, last))
    by_form = tags_first > 0.9 and set(columns[first]) != {"I"}
    if tags_last < 0.5 and (by_form or kinds_last > max(100, 3 * kinds_first)):
        return first + 1, first
    return first, last


def _report_varied_tags(
    columns: list[tuple[str, ...]], word: int, tag: int, name: str, known: Collection[str]
) -> None:
    """Warn if the choice rests on position or on numbers alone, and the other order would do."""
    words, tags = len(set(columns[word])), len(set(columns[tag]))
    if _share_of_tags(columns[tag], known) < 0.5 and (tag < word or tags > words):
        warn(
            f"{name}: the words were taken from column {word} ({words:,} different ones in the "
            f"first lines), and the tags from column {tag} ({tags:,}). To confirm or change that, "
            "set text_column and label_column."
        )
