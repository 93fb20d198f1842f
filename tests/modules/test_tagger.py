"""The default tagger, and the entities that it finds in raw text."""

import csv
import random
import string
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from seqeval.metrics import f1_score
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from lightning_ext import (
    InputError,
    JSONLogger,
    TokenClassificationData,
    TokenClassifier,
    default_callbacks,
)
from lightning_ext.cli._predict import PredictionFile
from lightning_ext.encoders import CNNEncoder, RNNEncoder, Transitions
from tests.support.entities import tagged_sentences
from tests.support.trainers import quiet_trainer


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    model = TokenClassifier()
    data = TokenClassificationData(tagged_sentences(240), val_fraction=0, max_length=32)
    quiet_trainer(max_epochs=8).fit(model, data)
    return model.eval()


def found_in(tagger, text):
    [entities] = tagger.entities([text])
    assert all(text[each.start : each.end] == each.text for each in entities)
    assert all(0 < each.probability <= 1 for each in entities)
    return [(each.text, each.label) for each in entities]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ana flew to New York.", [("Ana", "person"), ("New York", "place")]),
        ("\ufeff \tAna\u00a0saw\r\nNew \n York,", [("Ana", "person"), ("New \n York", "place")]),
        ("Zoe\u0308 flew to 東京.", [("Zoe\u0308", "person"), ("東京", "place")]),
        ("\ud800 \x00 met Bob Marley", [("Bob Marley", "person")]),
        ("", []),
        (" \u200b\n", []),
    ],
)
def test_entities_have_their_offsets_in_the_text_as_given(tagger, text, expected):
    assert found_in(tagger, text) == expected


def test_offsets_count_characters_past_emoji_and_links(tagger):
    text = "👩🏽‍🚀🇵🇪 ﬁ https://example.org/a?b=1 and Ana flew to Lima"
    assert found_in(tagger, text)[-2:] == [("Ana", "person"), ("Lima", "place")]


def test_no_cut_in_a_long_text_splits_an_entity(tagger):
    expected = [("Carl von Linné", "person"), ("Rio de Janeiro", "place")] * 150
    assert found_in(tagger, "Carl von Linné in Rio de Janeiro and saw " * 150) == expected


@pytest.mark.filterwarnings("ignore:.*Every word is kept")
def test_long_sentences_are_scored_and_written_as_they_are_tagged(tagger):
    rows = tagged_sentences(6, seed=3, most_chunks=150)
    sentences = [words for words, _ in rows]
    # With some labels wrong, the score depends on how many entities there are.
    truth = [[tag.replace("place", "person") for tag in tags] for _, tags in rows]
    guesses = tagger.tag(sentences)
    assert guesses == [tags for _, tags in rows]

    test = list(zip(sentences, truth, strict=True))
    data = TokenClassificationData(test_file=test, predict_file=sentences)
    trainer = quiet_trainer(callbacks=[PredictionFile(Path("tags.csv"))])
    [logged] = trainer.test(tagger, data, verbose=False)
    assert logged["test/entity_f1"] == pytest.approx(f1_score(truth, guesses))
    trainer.predict(tagger, data)
    with Path("tags.csv").open(encoding="utf-8-sig") as file:
        written = [(int(row["sentence"]), row["label"]) for row in csv.DictReader(file)]
    assert written == [(number, tag) for number, tags in enumerate(guesses) for tag in tags]


def test_entities_refuses_what_it_cannot_read(tagger):
    assert tagger.entities([]) == []
    with pytest.raises(InputError, match=r"pass \[text\]"):
        tagger.entities("Ana")
    with pytest.raises(InputError, match=r"texts\[1\] is \['Ana'\]"):
        tagger.entities(["Ana", ["Ana"]])
    plain, data = TokenClassifier(), TokenClassificationData([(["a", "b"], ["DET", "NOUN"])] * 9)
    quiet_trainer().fit(plain, data)
    with pytest.raises(InputError, match=r"labels are DET, NOUN.*call tag"):
        plain.entities(["a b"])


def test_logits_do_not_depend_on_padding_or_other_rows(tagger):
    ids = torch.randint(tagger.embedding.num_embeddings, (5, 12))
    lengths = torch.tensor([12, 7, 2, 1, 0])
    together = tagger(ids.where(torch.arange(12) < lengths[:, None], -5), lengths)
    assert together.isfinite().all()
    for row, logits, length in zip(ids, together, lengths.tolist(), strict=True):
        torch.testing.assert_close(tagger(row[None, :length], [length])[0], logits[:length])


def test_it_exports_for_any_batch_and_length(tagger):
    batch, time = torch.export.Dim("batch"), torch.export.Dim("time")
    shapes = {"inputs": {0: batch, 1: time}, "lengths": {0: batch}}
    example = torch.ones(2, 5, dtype=torch.long), torch.tensor([5, 3])
    exported = torch.export.export(tagger, example, dynamic_shapes=shapes, strict=False).module()
    for lengths in [9, 1, 4], [3], [1]:
        other = torch.randint(40, (len(lengths), max(lengths))), torch.tensor(lengths)
        torch.testing.assert_close(exported(*other), tagger(*other))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_it_trains_and_tags_in_other_precisions(precision):
    model, trainer = TokenClassifier(), quiet_trainer(precision=precision)
    trainer.fit(model, TokenClassificationData(tagged_sentences(30, "BIOES")))
    assert trainer.callback_metrics["val/loss"].isfinite()
    assert len(model.entities(["Ana flew", ""])) == 2


def test_transitions_give_the_marginals_of_all_valid_sequences():
    allowed, scores = torch.rand(4, 4) < 0.7, torch.randn(3, 3, dtype=torch.float64)
    weights, (a, b, c) = allowed.double().clamp(min=1e-4), scores.exp()
    pairs = weights[:3, :3]
    joint = torch.einsum(
        "i,ij,j,jk,k->ijk", weights[3, :3] * a, pairs, b, pairs, c * weights[:3, 3]
    )
    expected = torch.stack([joint.sum((1, 2)), joint.sum((0, 2)), joint.sum((0, 1))]) / joint.sum()
    found = Transitions(allowed)(scores[None], torch.tensor([3]))[0].softmax(1)
    torch.testing.assert_close(found, expected)


def invented(count, seed):
    """Return sentences in which a capital, a suffix and the word before each mark a new word."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        a, b, c, d = ("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(4))
        phrases = [
            [(a.title(), "B-person")],
            [(b + "ase", "B-enzyme")],
            [("near", "O"), (c, "B-place")],
            [(d, "O")],
        ]
        rng.shuffle(phrases)
        rows.append(tuple(map(list, zip(*(pair for p in phrases for pair in p), strict=True))))
    return rows


def test_new_words_are_known_by_shape_affix_and_context_and_no_watcher_objects():
    seed_everything(0)
    model, data = TokenClassifier(), TokenClassificationData(invented(400, 0), invented(50, 1))
    callbacks = default_callbacks()
    trainer = quiet_trainer(max_epochs=8, callbacks=callbacks, logger=JSONLogger())
    with warnings.catch_warnings(record=True) as caught:
        trainer.fit(model, data)
    assert trainer.callback_metrics["val/entity_f1"] > 0.9
    assert not any(getattr(c, name, ()) for c in callbacks for name in ("findings", "incidents"))
    assert [each for each in caught if "lightning_ext" in Path(each.filename).parts] == []


def test_averaging_its_weights_with_themselves_changes_nothing(tagger):
    average = AveragedModel(tagger, avg_fn=get_ema_avg_fn(0.97), use_buffers=True)
    for _ in range(3):
        average.update_parameters(tagger)
    batch = torch.arange(tagger.embedding.num_embeddings)[None], [tagger.embedding.num_embeddings]
    torch.testing.assert_close(average(*batch), tagger(*batch), atol=1e-3, rtol=0)


def test_a_checkpoint_restores_it(tagger):
    trainer = quiet_trainer()
    trainer.validate(tagger, TokenClassificationData(tagged_sentences(30)), verbose=False)
    trainer.save_checkpoint("tagger.ckpt")
    texts = ["Ana saw Quito and Rio de Janeiro"]
    loaded = TokenClassifier.load_from_checkpoint("tagger.ckpt")
    assert loaded.entities(texts) == tagger.entities(texts)


def test_weights_of_the_first_revision_resume_in_a_plain_tagger():
    """With ``vocab_size`` and ``num_classes``, a model has the layers of the first release."""
    rows, options = tagged_sentences(40), {"dropout": 0.0, "token_dropout": 0.0}
    spec = TokenClassificationData(rows).complete_spec(TokenClassifier().data_spec)
    sizes = {"vocab_size": spec.tokenizer.vocab_size, "num_classes": len(spec.labels)}
    trainer = quiet_trainer()
    trainer.fit(TokenClassifier(**sizes, **options), TokenClassificationData(rows))
    trainer.save_checkpoint("old.ckpt")

    models = TokenClassifier(**options), TokenClassifier(CNNEncoder(), **options)
    for model in models:
        quiet_trainer(max_epochs=2).fit(model, TokenClassificationData(rows), ckpt_path="old.ckpt")
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_an_encoder_that_a_subclass_puts_in_is_kept():
    class Recurrent(TokenClassifier):
        def __init__(self):
            super().__init__()
            self.encoder = RNNEncoder(hidden_size=4)

    quiet_trainer().fit(model := Recurrent(), TokenClassificationData(tagged_sentences(20)))
    assert isinstance(model.encoder, RNNEncoder)


def test_frozen_word_vectors_stay_while_the_spelling_learns():
    Path("vectors.txt").write_text("Ana 1 2 3\nflew 4 5 6\n")
    model = TokenClassifier(word_vectors="vectors.txt", freeze_embedding=True)
    quiet_trainer().fit(model, TokenClassificationData(tagged_sentences(40)))
    assert model.embedding.weight[model.data_spec.tokenizer.words()["Ana"]].tolist() == [1, 2, 3]
    assert model.embedding.affixes.requires_grad
