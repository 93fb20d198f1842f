import pytest
import torch

from lightning_ext import InputError, SequenceClassifier, TextClassificationData
from lightning_ext.encoders import PretrainedEncoder, RNNEncoder
from tests.support.jobs import pair_file, pair_rows
from tests.support.models import save_tiny_bert
from tests.support.trainers import quiet_trainer

PAIRS = [row[:2] for row in pair_rows(30, seed=1)] + [("", "pear"), ("saw", ""), ("", "")]


def fitted(model, epochs=1):
    data = TextClassificationData(pair_file("train.csv"), text_column=["first", "second"])
    trainer = quiet_trainer(max_epochs=epochs)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return SequenceClassifier.load_from_checkpoint("model.ckpt")


@pytest.mark.parametrize(
    "options", [dict, lambda: {"ngrams": True}, lambda: {"encoder": RNNEncoder(hidden_size=16)}]
)
def test_the_two_sides_are_compared_alike_in_any_batch(options):
    model = fitted(SequenceClassifier(**options(), learning_rate=0.005), epochs=12)
    assert (model.ngrams is not None) == ("ngrams" in options())
    answers = model.classify(PAIRS)
    assert [answer.label for answer in answers[:30]] == [row[2] for row in pair_rows(30, seed=1)]
    for answer, alone in zip(answers, model.classify(PAIRS, batch_size=1), strict=True):
        assert answer.probabilities == pytest.approx(alone.probabilities, abs=1e-5)
    with pytest.raises(InputError, match="pairs"):
        model.classify(["a pear"])


def test_a_model_with_its_sizes_given_still_compares():
    model = fitted(SequenceClassifier(vocab_size=999, num_classes=2), epochs=10)
    assert [a.label for a in model.classify([("a saw", "my saw"), ("a saw", "my fox")])] == [
        "same",
        "other",
    ]


def test_a_pretrained_encoder_gets_its_own_pair_form_with_segments():
    from transformers import AutoTokenizer

    model = fitted(SequenceClassifier(PretrainedEncoder(save_tiny_bert("bert")))).eval()
    texts = [list(side) for side in zip(*PAIRS[:9], strict=True)]
    inputs = AutoTokenizer.from_pretrained("bert")(
        *texts, padding=True, return_tensors="pt", return_token_type_ids=True
    )
    assert inputs["token_type_ids"].any()
    real = inputs["attention_mask"].unsqueeze(2)
    logits = model.head((model.encoder.model(**inputs)[0] * real).sum(1) / real.sum(1))
    probabilities = [list(answer.probabilities.values()) for answer in model.classify(PAIRS[:9])]
    torch.testing.assert_close(torch.tensor(probabilities), model.to_probabilities(logits))
