"""Column names: when two are the same, and which ones people use for a text and a label."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from difflib import get_close_matches
from functools import lru_cache

# Each role's own name, and then the names that are used for it if no column has that one.
TEXT_NAMES = (
    {"text"},
    {
        *("texts", "sentence", "sentences", "review", "tweet", "message", "utterance", "query"),
        *("question", "comment", "content", "body", "document", "description", "input", "phrase"),
        *("review text", "comment text", "tweet text", "full text", "data.text"),
        *("texte", "texto", "testo", "tekst", "satz", "frase", "текст", "文本"),
    },
)
LABEL_NAMES = (
    {"label"},
    {
        *("labels", "class", "category", "target", "intent", "sentiment", "topic", "tag"),
        *("rating", "class index", "class name", "label name", "polarity", "emotion"),
        *("klasse", "kategorie", "classe", "catégorie", "categoría", "etiqueta", "метка", "标签"),
    },
)
ANY_TEXT_NAME = set.union(*TEXT_NAMES)
ANY_LABEL_NAME = set.union(*LABEL_NAMES)
USUAL_NAMES = ANY_TEXT_NAME | ANY_LABEL_NAME


@lru_cache(maxsize=1024, typed=True)  # every JSON record repeats its keys
def fold(name: Hashable) -> str:
    """Return what is left of a name without its case and spacing, and nothing for a filler.

    Example:
        >>> fold(" Review_Text "), fold("Unnamed: 0")
        ('review text', '')
    """
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    text = re.sub(r"[\s_\-\u200b\ufeff]+", " ", text).strip(" #*:")
    return "" if re.fullmatch(r"unnamed: \d+|index level \d+", text) else text


def did_you_mean(wanted: str | int, names: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of a table's names, if one is near.

    Example:
        >>> did_you_mean("Lable", ["text", "label"]), did_you_mean("topic", ["text", "label"])
        (" Did you mean 'label'?", '')
    """
    spelt = {fold(name): name for name in names if fold(name)}
    parts = [fold(part) for part in str(wanted).split(",")]
    if len(parts) > 1 and all(part in spelt for part in parts):
        return f" For several, write a list: '[{', '.join(spelt[part] for part in parts)}]'."
    close = get_close_matches(fold(wanted)[:100], spelt, n=1)
    return f" Did you mean {spelt[close[0]]!r}?" if close else ""


def is_id(name: str) -> bool:
    """Say whether a column is named as one that numbers the rows."""
    return bool(re.fullmatch(r"(\w+ )?(id|idx|index)|(no|nr|number)\.?", fold(name)))


def known_names(row: Iterable[str], expected: set[str]) -> int:
    """Count a row's different names that are usual or ``expected``. Two are no accident."""
    names = {fold(cell.strip(' "')) for cell in row}
    return sum(name in USUAL_NAMES or name in expected or is_id(name) for name in names)
