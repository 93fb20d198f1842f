from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from lightning_ext import (
    FeatureSequenceData,
    SequenceClassifier,
    TextClassificationData,
    TokenClassificationData,
    TokenClassifier,
)
from lightning_ext._utils.masks import length_mask
from lightning_ext.encoders import BagEncoder, CNNEncoder, RNNEncoder
from tests.support.models import ENCODERS, TOPICS, PlainEncoder, labelled_texts, make_encoder
from tests.support.trainers import quiet_trainer

POOLINGS = ["last", "first", "mean", "max", "attention"]
LENGTHS = torch.tensor([7, 1, 0, 3, 2])  # some shorter than a kernel, and one empty


def randomised(model):
    """Leave no parameter at zero, where it could hide a leak."""
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


@pytest.mark.parametrize("name", [*ENCODERS, "pretrained", "default"])
def test_padding_and_neighbours_do_not_change_logits(name):
    encoder = None if name == "default" else make_encoder(name)
    ids = torch.randint(20, (5, 7))
    junk = F.pad(ids, (0, 4)).where(length_mask(LENGTHS, torch.empty(5, 11)), 10**6)
    for make in [*(partial(SequenceClassifier, pooling=p) for p in POOLINGS), TokenClassifier]:
        model = randomised(make(encoder, vocab_size=20, num_classes=3))
        batched, padded = model(ids, LENGTHS), model(junk, LENGTHS)
        assert padded.isfinite().all()
        for row, length in enumerate(LENGTHS):
            alone = model(ids[[row], :length], LENGTHS[[row]])[0]
            for logits in (batched[row], padded[row]):
                torch.testing.assert_close(logits[: len(alone)], alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("name", [*ENCODERS, "plain"])
def test_nan_padding_of_features_reaches_no_logit_and_no_gradient(name, pooling):
    encoder = ENCODERS.get(name, PlainEncoder)()
    model = randomised(SequenceClassifier(encoder, pooling=pooling, input_size=4, num_classes=3))
    x = torch.randn(5, 7, 4)
    logits = model(x.where(length_mask(LENGTHS, x)[..., None], torch.nan), LENGTHS)
    torch.testing.assert_close(logits, model(x, LENGTHS))
    logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("directions", [1, 2])
def test_last_pooling_gives_the_logits_of_torchs_final_packed_state(cell, directions):
    encoder = RNNEncoder(cell, 50, 2, bidirectional=directions == 2)
    sizes = {"embedding_dim": 50, "vocab_size": 733, "num_classes": 6}
    model = randomised(SequenceClassifier(encoder, pooling="last", **sizes))
    ids, lengths = torch.randint(733, (42, 300)), torch.tensor([300, 40, *range(1, 41)])
    vectors = model.embedding.weight[ids]
    _, state = encoder.rnn(pack_padded_sequence(vectors, lengths, True, enforce_sorted=False))
    hidden = state[0] if cell == "lstm" else state
    expected = model.head(torch.cat(list(hidden[-directions:]), 1))
    torch.testing.assert_close(model(ids, lengths), expected, atol=1e-4, rtol=1e-4)


IDS, TWO = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (((IDS[0], TWO), TWO - 1), r"inputs has shape \(3,\).*ids of shape \[batch, time\]"),
        (((IDS.float(), TWO), TWO - 1), r"inputs .* dtype torch.float32, but must hold ids"),
        (((IDS + 5, TWO), TWO - 1), "inputs holds the token id 10, .* from 0 to 9"),
        (((IDS - 2, TWO), TWO - 1), "inputs holds the token id -1, .* from 0 to 9"),
        (((IDS, TWO + 1), TWO - 1), "lengths holds 4, .* from 0 to 3"),
        (((IDS, TWO - 3), TWO - 1), "lengths holds -1, .* from 0 to 3"),
        (((IDS, TWO[:1]), TWO - 1), r"lengths has shape \(1,\).* of shape \(2,\)"),
        (((IDS, TWO.float()), TWO - 1), "lengths has dtype torch.float32"),
        (((IDS, TWO), TWO), "target holds the label 3, .* from 0 to 2"),
        (((IDS, TWO), torch.ones(2, 3)), "adds up to 3, .*task='multilabel'"),
        (((IDS, TWO), TWO - 1, TWO), "mask holds 3"),
    ],
)
def test_a_bad_batch_is_named_on_the_cpu_and_on_a_device(batch, message):
    model = SequenceClassifier(vocab_size=10, num_classes=3)
    with pytest.raises(ValueError, match=message):
        model.training_loss(batch)
    with pytest.raises(ValueError, match=message):
        model.training_loss(model.to("meta")._apply_batch_transfer_handler(batch))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: SequenceClassifier()(IDS, TWO), "no layers yet"),
        (lambda: SequenceClassifier(pooling="sum"), "pooling is 'sum'"),
        (lambda: SequenceClassifier(torch.nn.LSTM(2, 2)), r"build\(input_size\)"),
        (lambda: SequenceClassifier(vocab_size=5, input_size=5), "one or the other"),
        (lambda: SequenceClassifier(num_classes=3, labels=["a", "b"]), "num_classes is 3"),
        (lambda: SequenceClassifier(num_classes=1), "multilabel"),
        (
            lambda: SequenceClassifier(num_classes=3, vocab_size=5, class_weights=[1, 2]),
            "3 classes",
        ),
        (lambda: SequenceClassifier(vocab_size=9, num_classes=2).classify(["a"]), "no tokenizer"),
        (lambda: SequenceClassifier().classify("a"), r"pass \[text\]"),
        (lambda: SequenceClassifier().classify(["a", None]), r"texts\[1\] is None"),
    ],
)
def test_misuse_is_explained(use, message):
    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.parametrize("name", ["default", "bag", "cnn", "transformer", "pretrained"])
def test_an_exported_classifier_takes_any_batch_size_and_length(name):
    encoder = None if name == "default" else make_encoder(name)
    model = randomised(SequenceClassifier(encoder, vocab_size=20, num_classes=3))
    batch, time = torch.export.Dim("batch", max=4096), torch.export.Dim("time", max=256)
    example = torch.randint(20, (5, 7)), LENGTHS
    shapes = {0: batch, 1: time}, {0: batch}
    exported = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
    for lengths in map(torch.tensor, ([1], [2, 0, 1], [40] * 8 + [3])):
        ids = torch.randint(20, (len(lengths), int(lengths.max())))
        torch.testing.assert_close(exported.module()(ids, lengths), model(ids, lengths))


def test_the_trained_default_exports_for_one_row_and_any_length():
    model = SequenceClassifier()
    quiet_trainer(max_epochs=1).fit(model, TextClassificationData(labelled_texts(30)))
    batch, time = torch.export.Dim("batch"), torch.export.Dim("time")
    example = torch.zeros(2, 5, dtype=torch.long), torch.tensor([5, 3])
    shapes = {0: batch, 1: time}, {0: batch}
    exported = torch.export.export(model.eval(), example, dynamic_shapes=shapes, strict=False)
    for size in (1, 300):
        row = torch.randint(20, (1, size)), torch.tensor([size])
        torch.testing.assert_close(exported.module()(*row), model(*row))


def test_a_smoothed_loss_has_the_weight_of_its_label():
    options = {"class_weights": [1.0, 5.0, 0.5], "label_smoothing": 0.2}
    model = SequenceClassifier(vocab_size=10, num_classes=3, **options).eval()
    target, weight = torch.tensor([1, 2]), torch.tensor([5.0, 0.5])
    by_row = F.cross_entropy(model(IDS, TWO), target, reduction="none", label_smoothing=0.2)
    found = model.training_loss(((IDS, TWO), target)).mean()
    torch.testing.assert_close(found, by_row @ weight / weight.sum())


@pytest.mark.parametrize("classes", [1, 4])
def test_multilabel_loss_and_scores_leave_missing_labels_out(classes):
    options = {"task": "multilabel", "label_smoothing": 0.2, "input_size": 2}
    model = randomised(SequenceClassifier(num_classes=classes, **options))
    inputs = torch.randn(60, 3, 2) * 3, torch.full((60,), 3)
    model.head.bias.data -= model(*inputs).detach().mean(0)
    logits, known = model(*inputs).detach(), torch.rand(60, classes) < 0.7
    target = torch.randint(2, (60, classes)).float()
    loader = DataLoader([(inputs, target.where(known, torch.nan))], None)
    scores = quiet_trainer().test(model, loader, verbose=False)[0]
    columns = [(target[known[:, c], c], logits[known[:, c], c] > 0) for c in range(classes)]
    smoothed = target[known] * 0.8 + 0.1
    assert {
        name: scores[name] for name in ("test/loss", "test/accuracy", "test/macro_f1")
    } == pytest.approx(
        {
            "test/loss": F.binary_cross_entropy_with_logits(logits[known], smoothed).item(),
            "test/accuracy": sk.accuracy_score(target[known], logits[known] > 0),
            "test/macro_f1": np.mean([sk.f1_score(*column) for column in columns]),
        },
        rel=1e-5,
    )


def test_a_tagger_is_scored_on_real_positions_whatever_the_padding_holds():
    model = randomised(TokenClassifier(vocab_size=20, num_classes=3))
    ids, target = torch.randint(20, (5, 7)), torch.randint(3, (5, 7))
    target[0, 0] = -100
    real = length_mask(LENGTHS, ids)
    loader = DataLoader([((ids, LENGTHS), target.where(real, 77))], None)
    scores = quiet_trainer().test(model, loader, verbose=False)[0]
    logits, labels = model(ids, LENGTHS)[real][1:].detach(), target[real][1:]
    assert scores["test/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert scores["test/accuracy"] == pytest.approx(sk.accuracy_score(labels, logits.argmax(1)))


def test_the_default_classifier_learns_and_classify_leaves_it_as_it_was():
    model = SequenceClassifier()
    quiet_trainer(max_epochs=8).fit(model, TextClassificationData(labelled_texts(), batch_size=8))
    texts, labels = zip(*labelled_texts(30, seed=1), strict=True)
    model.dropout.eval()
    predictions = model.classify(texts, batch_size=4)
    assert tuple(prediction.label for prediction in predictions) == labels
    assert model.training
    assert not model.dropout.training
    first = predictions[0]
    assert first.probability == max(first.probabilities.values())
    assert sum(first.probabilities.values()) == pytest.approx(1)
    assert model.classify([]) == []
    assert model.classify([""])[0].label in TOPICS


def test_a_tagger_learns_to_label_words():
    kind = {word: topic for topic, words in TOPICS.items() for word in words}
    sentences = [text.split() for text, _ in labelled_texts()]
    tagged = [(words, [kind.get(word, "O") for word in words]) for words in sentences]
    model = TokenClassifier(CNNEncoder(16), learning_rate=0.01)
    quiet_trainer(max_epochs=5).fit(model, TokenClassificationData(tagged, batch_size=8))
    tags = model.tag([["my", "old", "fox"], [], ["", "pear"]])
    assert tags == [["O", "O", "animal"], [], [None, "fruit"]]


def test_features_are_standardised_by_the_training_rows():
    rng = np.random.default_rng(0)
    arrays = [rng.normal([1000 + i % 2 * 50, 0], [10, 1e-3], (3 + i % 4, 2)) for i in range(40)]
    rows = (arrays, [str(i % 2) for i in range(40)])
    model, trainer = SequenceClassifier(input_size=2, num_classes=2), quiet_trainer(max_epochs=10)
    trainer.fit(model, FeatureSequenceData(rows, val=rows, batch_size=8))
    np.testing.assert_allclose(model.embedding.std, np.concatenate(arrays).std(0), rtol=1e-4)
    assert trainer.callback_metrics["val/accuracy"] == 1


def test_the_default_schedule_warms_up_and_ends_at_zero_unless_there_is_no_end():
    data = TextClassificationData(labelled_texts(40), batch_size=2, val_fraction=0)
    rates = []

    class Watched(SequenceClassifier):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])
            self.trainer.should_stop = len(rates) == 25

    quiet_trainer().fit(Watched(BagEncoder(), learning_rate=1.0), data)
    assert rates == pytest.approx([0.5, *(1 - step / 20 for step in range(1, 20))])
    rates.clear()
    quiet_trainer(max_epochs=-1).fit(Watched(BagEncoder(), learning_rate=1.0), data)
    assert rates == pytest.approx([step / 200 for step in range(1, 26)])


def test_pretrained_weights_get_their_own_rate_and_tokenizer():
    model, trainer = SequenceClassifier(make_encoder("pretrained")), quiet_trainer()
    trainer.fit(model, TextClassificationData(labelled_texts()))
    new, pretrained = trainer.optimizers[0].param_groups
    assert new["initial_lr"] > pretrained["initial_lr"] == 1e-4
    assert set(pretrained["params"]) == set(model.encoder.parameters())
    assert model.data_spec.tokenizer.encode(["The apples"]).ids.tolist() == [2, 5, 11, 10, 3]


@pytest.mark.parametrize("frozen", [True, False])
def test_word_vectors_start_the_embedding(frozen, tmp_path):
    (tmp_path / "vectors.txt").write_text("apple 1 2 3\nzebra 0 0 0\nthe 4 5 6\n")
    model = SequenceClassifier(word_vectors=tmp_path / "vectors.txt", freeze_embedding=frozen)
    quiet_trainer().fit(model, TextClassificationData(labelled_texts()))
    rows = model.embedding.weight[model.data_spec.tokenizer.encode(["apple the"]).ids]
    expected = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    torch.testing.assert_close(rows, expected, atol=0.05, rtol=0)
    assert torch.equal(rows, expected) == frozen


def accuracy_after(model, **options):
    trainer = quiet_trainer(max_epochs=6, **options)
    trainer.fit(
        model, TextClassificationData(labelled_texts(), labelled_texts(30, 1), batch_size=8)
    )
    return trainer.callback_metrics["val/accuracy"]


def test_clipping_works_with_the_default_optimizer_under_mixed_precision():
    norms = []

    class Watched(SequenceClassifier):
        def on_before_zero_grad(self, optimizer):  # the last step's, as the optimizer saw them
            gradients = [p.grad for p in self.parameters() if p.grad is not None]
            norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    assert accuracy_after(Watched(), precision="bf16-mixed", gradient_clip_val=0.25) == 1
    assert max(norms) == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "precision", "rate"), [("bilstm", "bf16-mixed", 0.01), ("cnn", "16-true", None)]
)
def test_half_precision_trains(name, precision, rate):
    model = SequenceClassifier(ENCODERS[name](), learning_rate=rate)
    assert accuracy_after(model, precision=precision) > 0.9


def test_the_network_and_the_linear_model_learn_apart_and_answer_together():
    model = randomised(SequenceClassifier(vocab_size=10, num_classes=3, token_dropout=0, dropout=0))
    target = torch.tensor([1, 2])
    network, linear = model.head(model.pool(model.encode(IDS, TWO), TWO)), model.ngrams(IDS, TWO)
    losses = [F.cross_entropy(part, target, label_smoothing=0.1) for part in (network, linear)]
    loss = model.train().training_loss(((IDS, TWO), target)).mean()
    torch.testing.assert_close(loss, sum(losses) / 2)
    torch.testing.assert_close(model(IDS, TWO), (network + linear) / 2)
