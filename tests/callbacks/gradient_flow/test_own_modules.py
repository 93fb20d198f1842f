import pytest
import torch
from torch import nn

from lightning_ext import (
    MaskedLossModule,
    SequenceClassifier,
    TextClassificationData,
    TokenClassifier,
    encoders,
)
from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, check_gradient_flow
from lightning_ext.losses import MaskedHuberLoss
from tests.callbacks.gradient_flow.models import blamed_line, fit, names
from tests.support.trainers import quiet_trainer

ENCODERS = {
    "bag": encoders.BagEncoder,
    "cnn": encoders.CNNEncoder,
    "lstm": lambda: encoders.RNNEncoder("lstm", hidden_size=8, num_layers=2),
    "gru": lambda: encoders.RNNEncoder("gru", hidden_size=8, bidirectional=False),
    "transformer": lambda: encoders.TransformerEncoder(8, num_heads=2),
}
SIZES = {"vocab_size": 30, "num_classes": 3, "embedding_dim": 8}


def sequences(count, per_token=False):
    shape = (4, 6) if per_token else (4,)
    inputs = [(torch.randint(1, 30, (4, 6)), torch.tensor([6, 3, 1, 4])) for _ in range(count)]
    return [(pair, torch.randint(3, shape)) for pair in inputs]


@pytest.mark.parametrize(
    ("kind", "encoder", "options"),
    [(SequenceClassifier, encoder, {}) for encoder in ENCODERS]
    + [(SequenceClassifier, "lstm", {"pooling": pooling}) for pooling in ("last", "attention")]
    + [(TokenClassifier, "lstm", {})],
)
def test_our_classifiers_raise_no_alarm_and_train_the_same(kind, encoder, options):
    data = sequences(8, per_token=kind is TokenClassifier)
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    check, weights = GradientFlowCheck("raise", every_n_steps=5), []
    for callbacks in ([check], []):
        torch.manual_seed(0)
        model = kind(ENCODERS[encoder](), **SIZES, **options)
        quiet_trainer(callbacks=callbacks, max_epochs=3).fit(model, loader, loader)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert check_gradient_flow(model, data[0]) == []


def test_texts_of_one_token_raise_no_alarm_although_no_token_has_a_neighbor_to_weigh():
    rows = [(letter, "vowel" if letter in "aeiou" else "other") for letter in "abcdefghi"] * 20
    model, check = SequenceClassifier(), GradientFlowCheck()
    trainer = quiet_trainer(callbacks=[check], max_epochs=1)
    trainer.fit(model, TextClassificationData(rows, batch_size=4))
    assert trainer.global_step > check.patience
    assert not model.ngrams.emphasis.cues.any()
    assert check.findings == []


def test_a_cut_in_a_users_encoder_is_blamed_on_their_line():
    class Cutting(encoders.RNNEncoder):
        def forward(self, x, lengths):
            return super().forward(x, lengths).detach()  # here

    model = SequenceClassifier(Cutting("lstm", hidden_size=8), pooling="max", **SIZES)
    [finding] = fit(model, data=sequences(8))
    assert finding.parameters == names(model, "embedding", "encoder")
    assert (finding.file, finding.line) == blamed_line(Cutting)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_missing_targets_and_all_masked_batches_raise_no_alarm(accumulate):
    class Forecaster(MaskedLossModule):
        def __init__(self):
            super().__init__(loss=MaskedHuberLoss())
            self.net = nn.Linear(3, 2)

        def forward(self, x):
            return self.net(x)

    data = [(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(40)]
    for position, (_, target) in enumerate(data):
        target[: 4 if position < 25 else 2] = torch.nan
    assert fit(Forecaster(), data=data, accumulate_grad_batches=accumulate) == []
