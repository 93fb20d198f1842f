"""Sentences with entities, and their tags in each scheme."""

import random

NAMES = {
    "person": ["Ana", "Bob Marley", "Zoë", "Carl von Linné"],
    "place": ["Lima", "New York", "Rio de Janeiro", "東 京"],
}
FILLERS = ["flew", "to", "met", "in", "and", "saw", ",", "."]
SCHEMES = ("BIO", "IOB1", "BIOES", "BILOU")


def tags_in(scheme, chunks):
    """Return the tags of chunks, which are each a type or ``None``, and a number of words."""
    tags, before = [], None
    for kind, size in chunks:
        if scheme in ("BIOES", "BILOU"):
            last, single = "ES" if scheme == "BIOES" else "LU"
            letters = single if size == 1 else "B" + "I" * (size - 2) + last
        else:
            letters = ("B" if scheme == "BIO" or kind == before else "I") + "I" * (size - 1)
        tags += [f"{letter}-{kind}" if kind else "O" for letter in letters]
        before = kind
    return tags


def tagged_sentences(count, scheme="BIO", seed=0, most_chunks=7):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        kinds = rng.choices([None, *NAMES], [3, 1, 1], k=rng.randint(2, most_chunks))
        phrases = [rng.choice(NAMES.get(kind, FILLERS)).split() for kind in kinds]
        tags = tags_in(scheme, zip(kinds, map(len, phrases), strict=True))
        rows.append(([word for phrase in phrases for word in phrase], tags))
    return rows
