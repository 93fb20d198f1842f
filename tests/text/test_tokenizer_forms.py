import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import tokenizers

from lightning_ext import InputError
from lightning_ext.text import Tokenizer
from tests.text.support import CORPUS, bert, gpt, roberta

PARTS = [
    *CORPUS[0].split(),
    *"  \t\n\u00a0\u3000\u200b\u0301\u00a8\x00\ufffd▁Σİ你🙂ﬁ,.",
    *("[SEP]", "[PAD]", "[UNK]", "</s>", "<|endoftext|>", "<0x41>", "\uff3bSEP\uff3d", "x" * 50),
]


def learnt(max_length=12, **options):
    return Tokenizer.train([*CORPUS, *PARTS[9:] * 3], max_length=max_length, **options)


def with_added_tokens(max_length):
    """As the first release learnt them."""
    backend = tokenizers.Tokenizer.from_str(learnt(max_vocab_size=300).definition)
    backend.add_special_tokens(["[PAD]", "[UNK]"])
    return Tokenizer(backend.to_str(), max_length)


SINGLE = [learnt, with_added_tokens, bert, roberta, gpt]
PAIRED = {
    "learnt": lambda length: learnt(length, pairs=True),
    **{make.__name__: lambda length, make=make: make(length).for_pairs() for make in SINGLE[2:]},
}


def texts(seed, count=200):
    rng = random.Random(seed)
    sizes = (rng.choice([0, 1, 2, 4, 8, 30]) for _ in range(count))
    return ["".join(rng.choice(PARTS) + rng.choice(["", " "]) for _ in range(n)) for n in sizes]


def rows(tokenizer, inputs):
    encoded = tokenizer.encode(inputs)
    return [encoded.ids[start:stop].tolist() for start, stop in pairwise(encoded.offsets)]


def alone(tokenizer, inputs):
    backend = tokenizers.Tokenizer.from_str(tokenizer.standalone())
    return [row.ids for row in backend.encode_batch(inputs)]


@pytest.mark.parametrize("length", [7, 12, 500])
@pytest.mark.parametrize("make", SINGLE)
def test_the_standalone_file_gives_the_same_ids_for_texts(make, length):
    tokenizer, inputs = make(length), texts(length)
    assert rows(tokenizer, inputs) == alone(tokenizer, inputs)


@pytest.mark.parametrize("length", [11, 24, 500])
@pytest.mark.parametrize("kind", PAIRED)
def test_the_standalone_file_gives_the_same_ids_for_pairs(kind, length):
    tokenizer, inputs = PAIRED[kind](length), list(pairwise(texts(length)))
    assert rows(tokenizer, inputs) == alone(tokenizer, inputs)
    uncut = rows(replace(tokenizer, max_length=9999), inputs)
    assert tokenizer.encode(inputs).cut == [i for i, row in enumerate(uncut) if len(row) > length]


@pytest.mark.parametrize("kind", PAIRED)
def test_no_text_spells_the_separator(kind):
    tokenizer = PAIRED[kind](9999)
    (empty,) = rows(tokenizer, [("", "")])
    for row in rows(tokenizer, list(pairwise(texts(0)))):
        assert row.count(tokenizer.separator) == empty.count(tokenizer.separator) > 0


@pytest.mark.parametrize("make", [bert, roberta])
def test_a_pretrained_tokenizer_keeps_its_own_pair_form(make):
    original, pair = make(30), ("a man sings", "someone makes music")
    assert rows(original.for_pairs(), [pair]) == alone(original, [pair])


def test_a_tokenizer_with_no_token_to_spare_is_refused_for_pairs():
    with pytest.raises(InputError, match="no special token"):
        gpt(special=()).for_pairs()


def test_the_wrong_kind_of_input_is_refused():
    with pytest.raises(InputError, match=r"Input 1 .* single texts"):
        learnt().encode(["a", ("a", "b")])
    for wrong in "ab", ("a", "b", "c"), ("a", None):
        with pytest.raises(InputError, match=r"Input 0 .* pairs of texts"):
            learnt(pairs=True).encode([wrong])


def test_a_byte_level_tokenizer_gives_words_their_leading_spaces():
    original, words = roberta(), ["man", "sings", "in", "New", "York"]
    tokenizer = original.for_words()
    encoded = tokenizer.encode_words([words])
    assert [encoded.ids.tolist()] == rows(original, [" " + " ".join(words)])
    assert encoded.word_positions() == [{index: index + 1 for index in range(5)}]
    assert tokenizer.for_words() == tokenizer
    other = bert()
    assert other.for_words() == other


def test_unseen_characters_stay_apart():
    tokenizer = Tokenizer.train(CORPUS, max_length=20)
    encoded = rows(tokenizer, ["龍", "鳳", "ж", "🙂"])
    assert [tokenizer.decode(row) for row in encoded] == ["龍", "鳳", "ж", "🙂"]
    spellings = tokenizer.spellings()
    assert len(set(spellings)) == tokenizer.vocab_size
    assert all(len(spellings[index]) == 1 for index in encoded[0])
    assert json.loads(tokenizer.definition)["model"]["byte_fallback"]
