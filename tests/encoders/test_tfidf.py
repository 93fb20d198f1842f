import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_ext import SequenceClassifier, TextClassificationData
from lightning_ext.encoders import TfIdfScores, _linear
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
    return found + [("text", g) for t in row for g in _linear._character_ngrams(SPELLINGS[t])]


@pytest.mark.parametrize("has_kernel", [True, False])
def test_two_rows_are_as_alike_as_their_weighted_features(has_kernel, monkeypatch):
    monkeypatch.setattr(_linear, "_has_embedding_bag", lambda weight: has_kernel)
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
        value[name] = math.log(1 + math.e * 20 / count) * (1 + _linear._TELLING_WEIGHT * telling)
        value[name] *= _linear._CHARACTER_WEIGHT if name[0] == "text" else 1
    vectors = torch.tensor([[own[name] * value[name] for name in value] for own in counts])
    norms = [math.hypot(*(value[name] for name in features_of(row))) or 1 for row in rows]
    vectors *= model.gain / torch.tensor(norms)[:, None]

    scores = model(*padded(rows, fill=99))[:, 0]
    found = torch.stack(
        [torch.autograd.grad(s, model.weight, retain_graph=True)[0] for s in scores]
    )
    torch.testing.assert_close(
        found[..., 0] @ found[..., 0].T, vectors @ vectors.T, atol=1e-3, rtol=1e-4
    )


def test_only_the_commonest_features_are_kept_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(_linear, "_MAX_WEIGHTS", 1)
    monkeypatch.setattr(_linear, "_MIN_FEATURES", len(set(features_of([6]))))
    batch = *padded([[6], [6], [6], [5]]), torch.tensor([[1.0], [torch.nan], [1.0], [1.0]])
    model = TfIdfScores(7, 1, 1, None).fitted(SPELLINGS, [batch])
    assert model.values.value[1:].gt(0).all()
    assert len(model.weight) == _linear._MIN_FEATURES + 1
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


def test_a_position_weighs_what_the_cues_around_it_add_up_to():
    torch.manual_seed(0)
    emphasis, features = _linear.Emphasis(9, gain=0.7), torch.randint(9, (3, 12, 2))
    assert emphasis(features).eq(1).all()
    emphasis.cues.data[1:] = torch.randn(8, _linear.NUM_CUES)
    expected = torch.zeros(3, 12)
    for row, at, other in itertools.product(range(3), range(12), range(12)):
        cues = emphasis.cues[features[row, other]].sum(0)
        for cue, decay in zip(cues, _linear._DECAYS, strict=True):
            distance = at - other if decay > 0 else other - at
            if 0 < distance <= _linear._REACH:
                expected[row, at] += 0.7 * cue.item() * abs(decay) ** distance
    torch.testing.assert_close(emphasis(features), (2 * (expected / 2).tanh()).exp())


def test_the_linear_model_learns_that_what_follows_a_word_decides():
    rng, opposite = random.Random(0), {"good": "bad", "bad": "good"}
    form = "so it is {} to me {} so it is {} to me"
    rows = [
        (form.format(first, word, opposite[first]), opposite[first] if word == "but" else first)
        for first, word in rng.choices(list(itertools.product(opposite, ["but", "though"])), k=200)
    ]
    model = SequenceClassifier()
    data = TextClassificationData(rows, rows, batch_size=8)  # none of the four texts can be spared
    quiet_trainer(max_epochs=8).fit(model, data)
    encoded = model.data_spec.tokenizer.encode([text for text, _ in rows])
    ids = padded([part.tolist() for part in np.split(encoded.ids, encoded.offsets[1:-1])])
    labels = torch.tensor([model.labels.index(label) for _, label in rows])
    assert model.ngrams(*ids).argmax(1).equal(labels)
    model.ngrams.emphasis.cues.data.zero_()  # the rows of both classes hold the same n-grams
    assert model.ngrams(*ids).argmax(1).eq(labels).float().mean() < 0.7


@pytest.mark.parametrize("repeats", [1, 2000])
def test_the_network_counts_for_less_the_fewer_tokens_it_learns_from(repeats):
    rows = [("a " * 100, "first"), ("b " * 100, "second")] * repeats
    model, trainer = SequenceClassifier(), quiet_trainer(max_steps=2)
    trainer.fit(model, TextClassificationData(rows, val_fraction=0))
    trainer.save_checkpoint("model.ckpt")
    batch, restored = padded([[2, 3], [3]]), SequenceClassifier.load_from_checkpoint("model.ckpt")
    network = model.eval().head(model.pool(model.encode(*batch), batch[1]))
    share = {1: 0.25, 2000: 0.5}[repeats]
    expected = share * network + (1 - share) * model.ngrams(*batch)
    torch.testing.assert_close(restored.eval()(*batch), expected)
