import copy
import pickle

from lightning_ext.text import DataSpec, Tokenizer
from tests.support.models import labelled_texts

TEXTS = [text for text, _ in labelled_texts()]


def ids(tokenizer, text):
    return tokenizer.encode([text]).ids.tolist()


def test_the_same_texts_give_the_same_tokenizer_in_any_copy():
    tokenizer = Tokenizer.train(TEXTS, max_length=9)
    ids(tokenizer, "used")
    spec = DataSpec(("a", "b"), tokenizer)
    assert tokenizer == Tokenizer.train(TEXTS, max_length=9)
    assert tokenizer == pickle.loads(pickle.dumps(tokenizer)) == copy.deepcopy(tokenizer)
    assert DataSpec.from_dict(spec.to_dict()) == spec


def test_a_known_word_is_one_token_and_a_new_one_keeps_its_stem():
    tokenizer = Tokenizer.train(TEXTS, max_length=9)
    assert len(ids(tokenizer, "Hammer")) == 1
    assert ids(tokenizer, "hammers")[0] == ids(tokenizer, "hammer")[0]
    assert tokenizer.decode(ids(tokenizer, "my  HAMMERS")) == "my hammers"


def test_both_forms_of_an_accent_are_one_and_emoji_and_han_are_kept():
    tokenizer = Tokenizer.train(["café 🙂 你好世界"] * 9, max_length=9)
    assert ids(tokenizer, "caf\u00e9") == ids(tokenizer, "cafe\u0301")
    assert tokenizer.decode(ids(tokenizer, "🙂世界")) == "🙂 世 界"


def test_long_texts_are_cut_and_counted():
    encoded = Tokenizer.train(TEXTS, max_length=3).encode(["a a a", "", "a a a a"])
    assert (encoded.offsets.tolist(), encoded.num_cut) == ([0, 3, 3, 6], 1)


def test_words_know_where_they_start():
    encoded = Tokenizer.train(TEXTS, max_length=4).encode_words([["hammers", "", "a", "a", "a"]])
    assert encoded.word_positions() == [{0: 0, 2: 2, 3: 3}]
