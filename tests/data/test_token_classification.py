import re
import zlib
from pathlib import Path

import pandas as pd
import pytest
import tokenizers
import torch

from lightning_ext._utils.errors import InputError
from lightning_ext.cli._predict import PredictionFile
from lightning_ext.data import TokenClassificationData
from lightning_ext.encoders import BagEncoder
from lightning_ext.modules import TokenClassifier
from lightning_ext.text import DataSpec, Tokenizer
from tests.data.support import Keeper, json_lines, save
from tests.support.trainers import quiet_trainer

SENTENCES = [
    (["Zoë", "likes", "Paris"], ["B-per", "O", "B-loc"]),
    (["#", "#fun", '"', "in", "München"], ["O", "O", "O", "O", "B-loc"]),
]
WNUT = Path(__file__).parents[3] / "shared" / "data" / "wnut17"


def conll(line="{word}\t{tag}\n", between="\n"):
    return between.join(
        "".join(
            line.format(i=i, word=w, tag=t) for i, (w, t) in enumerate(zip(*pair, strict=True), 1)
        )
        for pair in SENTENCES
    )


def read(source, **options):
    examples = TokenClassificationData(test_file=source, **options)._examples("test")
    return list(zip(examples.inputs, examples.labels, strict=True))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "content",
    [
        conll(),
        conll(between="\t\n\n \n"),
        conll("{word} {tag}\r\n", "\r\n").encode("cp1252"),
        conll().encode("utf-16"),
        "-DOCSTART- -X- -X- O\n\n" + conll("{word}  NN I-NP {tag} \n"),
        "# newdoc\n# sent_id = 1\n1-2\tZoëlikes"
        + "\t_" * 8
        + "\n"
        + conll("{i}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n", "\n# text = a b\n"),
        json_lines({"id": 1, "tokens": words, "ner_tags": tags} for words, tags in SENTENCES),
    ],
    ids=range(7),
)
def test_every_form_gives_the_same_sentences(content):
    assert read(save(content, "data.conll")) == SENTENCES


def test_sentences_can_be_given_in_python():
    words, tags = map(list, zip(*SENTENCES, strict=True))
    assert read(SENTENCES) == read((words, tags)) == read(tuple(SENTENCES)) == SENTENCES
    assert TokenClassificationData(predict_file=words).predict_sentences == words
    assert TokenClassificationData(predict_file=save(conll("{word}\n"))).predict_sentences == words


def test_each_words_label_is_on_its_first_token_only():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "Par", "##is", "in", "Zo", "##e"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    model = Keeper(DataSpec(("O", "loc", "per"), Tokenizer(backend.to_str(), max_length=7)))
    sentences = [
        (
            ["Zoe", "in", "Paris", "in"],
            ["per", "O", "loc", "O"],
        ),  # its last word starts another row
        (["\u200b", "Paris", "in"], ["O", "loc", None]),
    ]
    with pytest.warns(
        UserWarning, match=r"split 1 of 2 sentences into 2 pieces.*\(position 0\)"
    ) as caught:
        quiet_trainer().test(model, TokenClassificationData(test_file=sentences), verbose=False)
    for message in r"1 word with no tag \(position 1\)", r"1 word with no token.*\(position 1\)":
        assert any(re.search(message, str(each.message)) for each in caught)
    (ids, lengths), targets = model.batches["test"][0]
    assert ids.tolist() == [[2, 7, 8, 6, 4, 5, 3], [2, 6, 3, 0, 0, 0, 0], [2, 4, 5, 6, 3, 0, 0]]
    assert lengths.tolist() == [7, 3, 5]
    assert targets.tolist() == [
        [-100, 2, -100, 0, 1, -100, -100],
        [-100, 0, *[-100] * 5],
        [-100, 1, *[-100] * 5],
    ]


def run_on(count):
    """One sentence, as a file with no blank lines gives, in which only the end has the word z."""
    words = ["." if i % 7 == 6 else "a" if i < count - 9 else "z" for i in range(count)]
    return [(word, "OXY"[i % 3]) for i, word in enumerate(words)]


def test_a_file_with_no_blank_lines_is_trained_and_validated_on_every_word():
    words = [(f"{i}" if i % 50 == 1 else w, tag) for i, (w, tag) in enumerate(run_on(3000))]
    path = save("".join(f"{word}\t{tag}\n" for word, tag in words))
    data, model = TokenClassificationData(path, max_length=50), Keeper()
    with pytest.warns(UserWarning, match=r"split 1 of 1 sentence into .* \(line 1\)"):
        quiet_trainer().fit(model, data)
    assert "z" in model.spec.tokenizer.words()
    batches = model.batches["train"] + model.batches["val"]
    targets = torch.cat([targets[targets >= 0] for _, targets in batches])
    assert targets.bincount().tolist() == [1000] * 3
    assert max(ids.shape[1] for (ids, _), _ in batches) <= 50

    by_line = {}
    for split in "train", "val":
        rows = data._encoded[split].examples
        assert len(rows.inputs) == len(data._dataset(split)) > 1
        for line, *row in zip(rows.positions, rows.inputs, rows.labels, strict=True):
            by_line.update(enumerate(zip(*row, strict=True), line))
    assert by_line == dict(enumerate(words, 1))


def test_a_checkpoint_that_was_split_by_whole_sentences_keeps_its_split():
    sentences = [(["a"] * 300, ["O", "X"] * 150)] * 4
    rows = zlib.crc32(repr([tags for _, tags in sentences]).encode())
    data = TokenClassificationData(sentences)
    split = {"fraction": 0.25, "seed": 0, "rows": rows}
    data.load_state_dict({"format_version": 1, "seed": 0, "split": split})
    assert data._examples("val").inputs == [["a"] * 300]


@pytest.mark.filterwarnings("ignore:.*Every word is kept")
def test_every_word_of_a_long_sentence_is_tagged():
    tags = {"a": "O", "z": "X", ".": "Y"}
    model = TokenClassifier(BagEncoder(), learning_rate=0.1)
    data = TokenClassificationData([(list(tags), list(tags.values()))] * 20, max_length=8)
    quiet_trainer(max_epochs=10).fit(model, data)
    sentences = [["z"], [word for word, _ in run_on(40)], ["a", "z"]]
    expected = [[tags[word] for word in words] for words in sentences]
    assert model.tag(sentences) == expected

    writer = PredictionFile(Path("out.csv"))
    data = TokenClassificationData(predict_file=list(map(" ".join, sentences)))
    quiet_trainer(callbacks=[writer]).predict(model, data)
    written = pd.read_csv("out.csv")
    assert written.text.tolist() == [word for words in sentences for word in words]
    assert written.label.tolist() == [tag for row in expected for tag in row]


def test_case_is_kept():
    spec = TokenClassificationData([(["Bath", "bath"], ["loc", "O"])] * 4).complete_spec(DataSpec())
    assert (
        spec.tokenizer.encode(["Bath"]).ids.tolist() != spec.tokenizer.encode(["bath"]).ids.tolist()
    )


def test_the_tag_column_comes_back_from_a_checkpoint():
    path = save(conll("{word} {tag} X\n"))
    data = TokenClassificationData(test_file=path)
    data.load_state_dict(TokenClassificationData(path, label_column=1).state_dict())
    assert data._examples("test").labels == [tags for _, tags in SENTENCES]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\n", "is empty"),
        (conll("{word}\n"), "has 1 column"),
        ("a O\nb O\nNew York loc\n", "line 3: there are 3 columns, but most lines have 2"),
        ([(["a", "b"], ["O"])], "position 0: there are 2 words and 1 tags"),
        ([("a b", "O O")], "needs a list of 'tokens' and a list of 'tags'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        read(save(source) if isinstance(source, str) else source)


def test_a_tag_never_seen_in_training_is_refused():
    data = TokenClassificationData(SENTENCES, save("a\tO\nb\tI-org\n"))
    with pytest.raises(InputError, match=r"never seen in training: 'I-org' \(line 2\)"):
        data.val_dataloader()


@pytest.mark.skipif(not WNUT.exists(), reason="needs the WNUT 2017 files")
def test_wnut17_has_its_published_number_of_sentences():
    assert len(read(WNUT / "wnut17train.conll")) == 3394
