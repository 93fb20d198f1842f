"""Small synthetic rows for each task, and a way to read what a run has logged."""

import json
import random
from pathlib import Path

from tests.support.models import TOPICS, write_csv

WORDS = [word for topic in TOPICS.values() for word in topic]
FILLERS = ["the", "a", "old", "my", "is"]


def _words(rng):
    words = rng.sample(WORDS, rng.randint(0, 3)) + rng.choices(FILLERS, k=rng.randint(1, 4))
    rng.shuffle(words)
    return words


def label_rows(count, seed=0, noise=0.0):
    """Return a text, then for each topic 1, 0, or ``None`` where that is not known."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words = _words(rng)
        flags = [
            (not set(own).isdisjoint(words)) != (rng.random() < noise) for own in TOPICS.values()
        ]
        rows.append((" ".join(words), *(None if rng.random() < 0.2 else int(f) for f in flags)))
    return rows


def number_rows(count, seed=0):
    """Return a text, a price in millions that its fruit sets, and a tiny weight from its tools."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words = _words(rng)
        fruit, tools = (len(set(TOPICS[topic]) & set(words)) for topic in ("fruit", "tool"))
        numbers = 5e6 + 1e5 * fruit + rng.gauss(0, 1e4), 1e-3 * tools + rng.gauss(0, 1e-4)
        rows.append((" ".join(words), *(None if rng.random() < 0.2 else n for n in numbers)))
    return rows


def pair_rows(count, seed=0):
    """Return two texts, and whether they name the same thing. Neither tells that by itself."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        thing, other = rng.sample(WORDS, 2)
        sides = (thing, thing if index % 2 else other)
        texts = (" ".join([*rng.choices(FILLERS, k=rng.randint(1, 3)), side]) for side in sides)
        rows.append((*texts, "same" if index % 2 else "other"))
    return rows


def label_file(path, count=200, **options):
    return write_csv(path, label_rows(count, **options), ("text", *TOPICS))


def number_file(path, count=200, **options):
    return write_csv(path, number_rows(count, **options), ("text", "price", "weight"))


def pair_file(path, count=200, **options):
    return write_csv(path, pair_rows(count, **options), ("first", "second", "label"))


def tables_in(folder):
    """Return the latest of each table, as a list of dictionaries."""
    lines = map(json.loads, Path(folder, "summaries.jsonl").read_text().splitlines())
    return {
        line["name"]: [dict(zip(line["columns"], row, strict=True)) for row in line["rows"]]
        for line in lines
        if line.get("kind") == "table"
    }
