import math
import random
from collections import Counter

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_ext import SequenceClassifier, TextClassificationData
from lightning_ext.encoders import TfIdfScores, _tfidf
from tests.support.trainers import quiet_trainer

SPELLINGS = ["[PAD]", "[SEP]", "▁sing", "▁sings", "▁ring", "er", "▁a"]


def padded(rows, fill=0):
    ids = pad_sequence([torch.tensor(row).long() for row in rows], True, padding_value=fill)
    return ids, torch.tensor([len(row) for row in rows])


def features_of(row):
    """Name a row's features, by the definition."""
    before = [0, 0, *row]
    found = [("token", token) for token in row]
    found += [(gap, before[at + 2 - gap], token) for at, token in enumerate(row) for gap in (1, 2)]
    return found + [("text", g) for t in row for g in _tfidf._character_ngrams(SPELLINGS[t])]


def test_two_rows_are_as_alike_as_their_weighted_features():
    rng = random.Random(0)
    rows = [rng.choices(range(2, 7), k=rng.randint(0, 5)) for _ in range(20)]
    labels = [float(2 in row) for row in rows]
    batches = [(*padded(rows[i::2]), torch.tensor(labels[i::2])[:, None]) for i in range(2)]
    model = TfIdfScores(7, 1, 1, None).fitted(SPELLINGS, batches)

    counts, mean = [Counter(features_of(row)) for row in rows], sum(labels) / 20
    value = {}
    for name, count in sum(counts, Counter()).items():
        shift = abs(sum(own[name] * (y - mean) for own, y in zip(counts, labels, strict=True)))
        telling = min(shift / math.sqrt(mean * (1 - mean)) / (count + 2), 1)
        value[name] = math.log(1 + math.e * 20 / count) * (1 + _tfidf._TELLING_WEIGHT * telling)
        value[name] *= _tfidf._CHARACTER_WEIGHT if name[0] == "text" else 1
    vectors = torch.tensor([[own[name] * value[name] for name in value] for own in counts])
    norms = [math.hypot(*(value[name] for name in features_of(row))) or 1 for row in rows]
    vectors *= _tfidf._GAIN / torch.tensor(norms)[:, None]

    scores = model(*padded(rows, fill=99))[:, 0]
    found = torch.stack(
        [torch.autograd.grad(s, model.weight, retain_graph=True)[0] for s in scores]
    )
    torch.testing.assert_close(
        found[..., 0] @ found[..., 0].T, vectors @ vectors.T, atol=1e-3, rtol=1e-4
    )


def test_only_the_commonest_features_are_kept_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(_tfidf, "_MAX_WEIGHTS", 1)
    monkeypatch.setattr(_tfidf, "_MIN_FEATURES", len(set(features_of([6]))))
    batch = *padded([[6], [6], [6], [5]]), torch.tensor([[1.0], [torch.nan], [1.0], [1.0]])
    model = TfIdfScores(7, 1, 1, None).fitted(SPELLINGS, [batch])
    assert model.values.value[1:].gt(0).all()
    assert len(model.weight) == _tfidf._MIN_FEATURES + 1
    assert model.keys.value[1] == 6


@pytest.mark.parametrize("space", [" ", ""])
def test_the_default_knows_a_new_word_by_its_letters(space):
    rng = random.Random(0)

    def rows(count):
        stems = ["".join(rng.choices("bcdfgklmnprst", k=4)) for _ in range(count)]
        kinds = [("ology", "field"), ("itis", "illness")] * count
        return [(f"on{space}{s}{end}", kind) for s, (end, kind) in zip(stems, kinds, strict=False)]

    model, trainer = SequenceClassifier(), quiet_trainer(max_epochs=3)
    trainer.fit(model, TextClassificationData(rows(200), rows(50)))
    tokens = model.data_spec.tokenizer.encode([f"{space}xx{end}" for end in ("olog", "iti")])
    ids = padded(
        [part.tolist() for part in torch.tensor(tokens.ids).tensor_split([tokens.offsets[1]])]
    )
    assert [model.labels[index] for index in model.ngrams(*ids).argmax(1)] == ["field", "illness"]
    assert trainer.callback_metrics["val/accuracy"] == 1
