"""Raw text to words, as corpora of entities split them: punctuation stands apart."""

import re
import unicodedata
from functools import lru_cache

# The pattern reads a copy of the text in which each character outside ASCII is one of these, or
# the ASCII character that it behaves like. Python's own \w knows neither marks nor scripts.
_MARK, _JOINER, _FLAG, _ALONE = "\u0300", "\u200d", "\u2691", "\u25a1"
_LIKE = {
    "\u2019": "'",
    "\u2010": "-",
    "\u2011": "-",
    "\u200b": " ",
    "\ufeff": " ",
    _JOINER: _JOINER,
}
_UNSPACED = ("CJK ", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "IDEOGRAPHIC")

_LETTERS = rf"\w[\w{_MARK}{_JOINER}]*"
_CLITIC = r"'[sS](?!\w)"
_WORD = re.compile(
    rf"""
      (?i:https?://|www\.) (?:[!#-'*-;=?-~{_MARK}] | \(\w*\))* (?:[\w/=#] | \(\w*\))
    | (?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr)\.(?!\w)
    | (?:[A-Za-z]\.){{2,9}}(?!\w)
    | [A-Z]\.(?=\ [A-Z])                          # an initial
    | (?<![^\w\ ]){_CLITIC}
    | [@#]?{_LETTERS} (?:
        (?: [-&@] | (?!{_CLITIC})' | \.(?![A-Z][a-z]) | (?<=\d)[,:/](?=\d) | \+(?=[\w.]{{1,64}}@) )
        {_LETTERS}
      )*
    | {_FLAG}{_FLAG}
    | ([!-~])\1* {_MARK}*
    | [^\ {_MARK}{_JOINER}] (?:{_MARK} | {_JOINER}{_ALONE}?)*   # an ideograph, an emoji, a sign
    """,
    re.VERBOSE | re.ASCII,
)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Return where each word starts and ends.

    A URL, an address, a handle, a number and an emoji are each one word. So is each character of
    Chinese and Japanese.
    """
    return [match.span() for match in _WORD.finditer("".join(map(_stand_in, text)))]


def split_words(text: str) -> list[str]:
    """Return the words at `word_spans`.

    Example:
        >>> split_words("Dr. Ng's e-mail (see www.ng.org/a).")
        ['Dr.', 'Ng', "'s", 'e-mail', '(', 'see', 'www.ng.org/a', ')', '.']
    """
    return [text[start:end] for start, end in word_spans(text)]


@lru_cache(maxsize=8192)
def _stand_in(character: str) -> str:
    category = unicodedata.category(character)
    if character in _LIKE:
        return _LIKE[character]
    if character.isspace() or category in ("Cc", "Cs"):
        return " "
    if character.isascii():
        return character
    name = unicodedata.name(character, "")
    if category[0] == "M" or category == "Cf" or name.startswith("EMOJI MODIFIER"):
        return _MARK
    if name.startswith("REGIONAL INDICATOR"):
        return _FLAG
    if category[0] not in "LN" or name.startswith(_UNSPACED):
        return _ALONE
    return "0" if category == "Nd" else "A" if character.isupper() else "a"
