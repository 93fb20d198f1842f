"""The package's DataModules, with synthetic rows for when no training file is given.

The configurations beside this file name these classes so that they run as they are. In a
configuration of your own, name those of `lightning_ext`.
"""

import random

import numpy as np

import lightning_ext

TOPICS = {
    "colour": ["red", "green", "teal", "amber"],
    "animal": ["otter", "heron", "fox", "moth"],
    "tool": ["hammer", "saw", "drill", "wrench"],
    "fruit": ["apple", "pear", "plum", "lemon"],
    "metal": ["iron", "zinc", "tin", "copper"],
    "tree": ["oak", "elm", "birch", "willow"],
}
FILLERS = ["we", "found", "the", "a", "near", "old", "that", "small"]


def sentences(count=600):
    """Yield words, their tags, and the topic of the one word that has any."""
    print("No training file was given, so the data is synthetic.")
    rng = random.Random(0)
    for topic in rng.choices(list(TOPICS), k=count):
        words = rng.choices(FILLERS, k=rng.randint(3, 12))
        at = rng.randrange(len(words))
        words[at] = rng.choice(TOPICS[topic])
        yield words, [topic if i == at else "O" for i in range(len(words))], topic


class TextClassificationData(lightning_ext.TextClassificationData):
    def __init__(self, train_file: str | None = None, **kwargs):
        rows = train_file or [(" ".join(words), topic) for words, _, topic in sentences()]
        super().__init__(train_file=rows, **kwargs)


class TokenClassificationData(lightning_ext.TokenClassificationData):
    def __init__(self, train_file: str | None = None, **kwargs):
        rows = train_file or [(words, tags) for words, tags, _ in sentences()]
        super().__init__(train_file=rows, **kwargs)


class FeatureSequenceData(lightning_ext.FeatureSequenceData):
    def __init__(self, train: str | None = None, **kwargs):
        rng = np.random.default_rng(0)
        rows = train or [
            (rng.normal([topic == name for name in TOPICS], 1, (len(words), len(TOPICS))), topic)
            for words, _, topic in sentences()
        ]
        super().__init__(train=rows, **kwargs)
