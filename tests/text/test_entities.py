"""Words in raw text, schemes of tags, and the rows of a long sentence."""

import pytest
from hypothesis import given, strategies as st

from lightning_ext.text import Tokenizer, find_scheme, passages, split_words, word_spans
from tests.support.entities import SCHEMES, tagged_sentences


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"Ana" flew (to New York).', '" Ana " flew ( to New York ) .'),
        ("O'Neil's e-mail isn't AT&T's...", "O'Neil 's e-mail isn't AT&T 's ..."),
        ("It 's 'so' Ana\u2019s", "It 's ' so ' Ana \u2019s"),
        ("Dr. J. Doe of St. Louis, U.S.A.", "Dr. J. Doe of St. Louis , U.S.A."),
        ("$1,200.50 at 9:30 on 1/2/24.Then", "$ 1,200.50 at 9:30 on 1/2/24 . Then"),
        ("(https://a.org/x_(y)?z=1), b+c@d.org!", "( https://a.org/x_(y)?z=1 ) , b+c@d.org !"),
        ("@ana_b: #NewYork", "@ana_b : #NewYork"),
        ("Lima👩🏽‍🚀🇵🇪🇵🇪❤️ok", "Lima 👩🏽‍🚀 🇵🇪 🇵🇪 ❤️ ok"),
        ("去了Lima和東京タワー。", "去 了 Lima 和 東 京 タ ワ ー 。"),
        ("नई दिल्ली। 서울에 Zoe\u0308", "नई दिल्ली । 서울에 Zoe\u0308"),
        ("\ufeffa\u00a0b\u200bc\u3000d\r\n", "a b c d"),
    ],
)
def test_raw_text_splits_as_corpora_do(text, words):
    assert split_words(text) == words.split(" ")


@given(st.text())
def test_no_letter_or_digit_is_lost_or_taken_twice(text):
    covered = [at for start, end in word_spans(text) for at in range(start, end)]
    assert covered == sorted(set(covered))
    assert {at for at, character in enumerate(text) if character.isalnum()} <= set(covered)


def scheme_of(rows):
    return find_scheme(sorted({tag for row in rows for tag in row} - {""}), rows)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scheme_is_found_despite_a_slip_and_untagged_words(scheme):
    rows = [tags for _, tags in tagged_sentences(100, scheme)]
    rows += [["O", "I-place", "O", "B-place"], *[["O", "", "I-place", ""]] * 50]
    assert scheme_of(rows) == scheme.replace("BILOU", "BIOES")


def test_a_scheme_that_could_never_give_some_type_is_not_taken():
    assert scheme_of([["B-place", "I-place", "O"]] * 99 + [["O", "I-date"]]) is None


@given(st.lists(st.tuples(st.sampled_from(["a", "bcb", "\u200b", "."]), st.booleans())))
def test_overlapping_rows_fit_and_tag_each_word_once(row):
    tokenizer, words = Tokenizer.train(["a b c ."], max_length=12), [word for word, _ in row]
    cut = tokenizer.encode_words([words]).cut
    found = passages(tokenizer, [words], cut, overlap=True, inside_entity=lambda _, i: row[i][1])
    assert [at for passage in found for at in passage.tagged] == list(range(len(words)))
    assert all(set(passage.tagged) <= set(passage.seen) for passage in found)
    assert not tokenizer.encode_words([[words[at] for at in p.seen] for p in found]).cut
