"""A tagged file in any usual layout gives its words and tags, and no comment or header."""

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from lightning_ext.data import TokenClassificationData
from tests.data.support import json_lines, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = [
    "#",
    "##",
    "#fun",
    "#a=b",
    "text",
    "word",
    "tag",
    "id",
    '"',
    '"so',
    "|",
    "=",
    "1",
    "O",
    "Zoë",
]
SENTENCE = st.lists(
    st.tuples(st.sampled_from(WORDS), st.sampled_from(["O", "B-per", "I-per"])),
    min_size=1,
    max_size=5,
)
PLAIN = [("Ana", "B-per"), ("sings", "O"), ("in", "O"), ("town", "O")]
LAYOUTS = {  # a line, and the header that it may have
    "tabs": ("{word}\t{tag}", "Word\tTag"),
    "spaces": ("{word} {tag}", "token label"),
    "four columns": ("{word} NN I-NP {tag}", "word pos chunk ner"),
    "numbered": ("{i}\t{word}\t{tag}", "id\tword\ttag"),
    "tag first": ("{tag}\t{word}", "tag\tword"),
    "numbered, tag first": ("{i} {tag} {word}", "no tag word"),
    "CoNLL-U": ("{i}\t{word}\t_\t{tag}" + "\t_" * 6, "# global.columns = ID FORM"),
}
COMMENTS = ["", "# sent_id = 1\n", "# id 5b0e\tdomain=en\n", "#\tnews.de\t[2005]\t1\t2\n"]


def read(source, **options):
    examples = TokenClassificationData(test_file=source, **options)._examples("test")
    rows = zip(examples.inputs, examples.labels, strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def to_tag(source, train=None, **options):
    return TokenClassificationData(train, predict_file=source, **options).predict_sentences


def written(sentences, line, comment=""):
    return "\n".join(
        comment + "".join(line.format(i=i, word=w, tag=t) + "\n" for i, (w, t) in enumerate(s, 1))
        for s in sentences
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sentences=st.lists(SENTENCE, max_size=4),
    comment=st.sampled_from(COMMENTS),
    has_header=st.booleans(),
)
def test_awkward_words_read_back_equal(layout, sentences, comment, has_header):
    (line, header), sentences = LAYOUTS[layout], [*sentences, *[PLAIN] * 6]
    path = save(f"{header}\n" * has_header + written(sentences, line, comment), "data.conll")
    assert read(path) == sentences
    assert to_tag(path) == [[word for word, _ in sentence] for sentence in sentences]


@pytest.mark.parametrize("tag", ["SYM", "#", "B-new"])
def test_the_word_hash_is_kept_with_a_tag_of_its_own(tag):
    sentences = [[("#", tag), ("1", "O")], PLAIN]
    assert read(save(written(sentences, "{word} NN I-NP {tag}"))) == sentences


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (written([PLAIN], "{word} {tag}", "# note\n"), r"\(line 1\). Each was read as a comment"),
        (written([PLAIN], "{word} NN {tag}", "# O\n"), r"\(line 1\). Each was read as a comment"),
        (written([PLAIN], "{word} {tag}", "Wort Marke\n"), "line 1: .* was read as the header"),
    ],
)
def test_a_line_that_may_have_been_a_word_is_reported(content, message):
    with pytest.warns(UserWarning, match=message):
        assert read(save(content)) == [PLAIN]


def test_a_header_chooses_the_columns_unless_they_are_given():
    path = save("sentence\ttag\tword\tpos\n" + written([PLAIN], "s1\t{tag}\t{word}\tNN"))
    assert read(path) == [PLAIN]
    assert read(path, label_column=3) == [[(word, "NN") for word, _ in PLAIN]]


def test_plain_tags_before_the_words_are_found_or_asked_about():
    sentences = [[(f"word{i}", "noun"), (f"other{i}", "verb")] for i in range(60)]
    many = save(written(sentences, "{tag} {word}"), "many")
    few = save(written(sentences[:3], "{tag} {word}"), "few")
    with pytest.warns(UserWarning, match="words were taken from column 1.*label_column"):
        assert read(many) == sentences
    with pytest.warns(UserWarning, match="words were taken from column 0.*label_column"):
        read(few)
    assert read(few, label_column=0) == read(few, text_column=1) == sentences[:3]
    trained = [(["a", "b"], ["noun", "verb"])] * 9
    assert read(few, train_file=trained) == sentences[:3]


@pytest.mark.parametrize(
    "texts",
    [
        ["Ana flew to Paris"],
        ["Ana sings", "Bob runs"],
        ["# 1 fan of Ana", "Hello", "I like it ."],
        ["Take I-95 to town", "Then E-mail me at noon"],
        [f"Book {i} seats to Oslo ." for i in range(30)],
    ],
)
def test_raw_text_to_tag_keeps_every_word(texts):
    sentences = [text.split() for text in texts]
    lines = save("\n".join(texts), "new.txt")
    assert to_tag(lines) == to_tag(lines, text_column=1) == to_tag(texts) == sentences
    assert to_tag(save(json_lines({"text": text} for text in texts))) == sentences


def test_columns_to_tag_are_known_by_the_training_tags_or_reported():
    trained = [(["a", "b"], ["noun", "verb"])] * 9
    assert to_tag(save("Ana noun\nsings verb\n"), trained) == [["Ana", "sings"]]
    with pytest.warns(UserWarning, match="2 lines from line 1, so they were read as a word and"):
        assert to_tag(save("Ana NNP\nsings VBZ\n"), trained) == [["Ana", "sings"]]


def test_a_list_of_words_is_tagged_whatever_column_training_had():
    assert to_tag(save("text\n#\n\nAna\n"), text_column=1) == [["text", "#"], ["Ana"]]


def test_a_line_of_text_that_is_taken_for_a_comment_is_reported():
    with pytest.warns(UserWarning, match=r"\(line 1\). Each was read as a comment"):
        assert to_tag(save("#1 fan of Ana\nHello\n")) == [["Hello"]]
