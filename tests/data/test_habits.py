"""One table, saved with any mix of people's habits, gives its own examples or is refused."""

import random
from collections import Counter

import pytest

from lightning_ext import InputError, TextClassificationData
from tests.data.support import delimited, save, save_workbook

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WORDS = [
    "the",
    "café",
    "was",
    "très",
    "good",
    "but",
    "slow",
    "and",
    "far",
    "too",
    "dear",
    "for",
    "what",
    "we",
    "had",
    "there",
]
MOODS = ("anger", "joy", "pride")
MARKERS = ["", "#N/A", "NULL", "N/A", "NaN", "#DIV/0!"]
FULL_WIDTH = {code: code + 0xFEE0 for code in map(ord, "0123456789.,")}


def clean_table(draw, task, delimiter):
    """Return texts, of which some hold the delimiter, each with its target."""
    rows = []
    for number in range(40):
        text = " ".join(draw.sample(WORDS, 6)) + f" no{number}"
        text = text.replace(" ", f"{delimiter} ", draw.choice([0, 0, 1, 2]))
        targets = {
            "multiclass": MOODS[number % 3],
            "multilabel": tuple(sorted({MOODS[number % 3], draw.choice(MOODS)})),
            "regression": draw.randrange(1, 80_000) / 4,
        }
        rows.append((text, targets[task]))
    return rows


def label_cells(draw, task, targets):
    """Return the label columns' names, and each row's cells in them."""
    if task == "regression":
        marks = draw.choice([{}, str.maketrans(".,", ",."), {ord(","): " "}, FULL_WIDTH])
        form = draw.choice(["{}", "${}", "{} €"])
        return ["price"], [[form.format(f"{n:,.2f}".translate(marks))] for n in targets]
    if task == "multilabel" and draw.random() < 0.5:
        yes, no = draw.choice([("1", "0"), ("1", ""), ("x", ""), ("TRUE", "FALSE")])
        return list(MOODS), [[yes if mood in own else no for mood in MOODS] for own in targets]
    spellings = draw.choice([[str], [str, str, str.title, str.upper, " {} ".format]])
    separator = draw.choice([",", ", ", ";", "|", " "])
    lists = ([own] if task == "multiclass" else own for own in targets)
    return ["label"], [[separator.join(draw.choice(spellings)(n) for n in own)] for own in lists]


def saved(draw, task, clean, delimiter):
    names, cells = label_cells(draw, task, [target for _, target in clean])
    header, rows = ["text", *names], [[t, *own] for (t, _), own in zip(clean, cells, strict=True)]
    if task == "multiclass" and draw.random() < 0.5:
        marker = draw.choice([*MARKERS, "NA"])
        for at in draw.sample(range(1, 40), 5):
            rows.insert(at, [f"nobody has read number {at} yet", marker])
    if task != "multiclass" and len(names) + (task == "regression") > 1 and draw.random() < 0.3:
        rows.append(["Total", *["987654"] * len(names)])
    if draw.random() < 0.2:
        rows[5][0], rows[9][0] = '"' + rows[5][0], rows[9][0] + '"'
    if draw.random() < 0.3:
        header, rows = ["id", *header], [[str(at), *row] for at, row in enumerate(rows, 100)]
    if draw.random() < 0.5:
        header, rows = header[::-1], [row[::-1] for row in rows]
    if len(names) > 1 or draw.random() < 0.7:
        rows = [*draw.choice([[], [["Spring reviews"], []]]), header, *rows]
    if draw.random() < 0.1:
        return save_workbook(Sheet=rows)
    content = delimited(rows, delimiter)
    if draw.random() < 0.3:  # by a program that quotes no text
        quoted = (
            [c if "no" in c else delimited([[c, ""]], delimiter)[:-2] for c in r] for r in rows
        )
        content = "".join(delimiter.join(row) + "\n" for row in quoted)
    encodings = ["utf-8", "utf-8-sig", "utf-16"] + ["cp1252"] * (max(content) < "\uff00")
    return save(content.replace("\n", draw.choice(["\n", "\r\n"])), encoding=draw.choice(encodings))


def as_read(path, task):
    examples = TextClassificationData(path, task=task, val_fraction=0)._examples("train")
    targets = {
        "multiclass": str.lower,
        "multilabel": lambda label: tuple(sorted(name.lower() for name in label.present)),
        "regression": lambda label: label[0],
    }
    assert len(set(examples.classes)) <= len(MOODS)
    assert not any(getattr(label, "unknown", ()) for label in examples.labels)
    texts = (text.strip('"') for text in examples.inputs)
    return list(zip(texts, map(targets[task], examples.labels), strict=True))


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_any_mix_of_habits_gives_the_clean_examples_or_a_refusal(task):
    outcomes = Counter()
    for seed in range(100):
        draw = random.Random(seed)
        delimiter = draw.choice(",;\t|")
        clean = clean_table(draw, task, delimiter)
        try:
            assert as_read(saved(draw, task, clean, delimiter), task) == clean, seed
            outcomes["read"] += 1
        except InputError as error:
            outcomes[str(error)] += 1
    assert outcomes["read"] >= 70, outcomes
