"""Small models and data that several test folders share."""

import csv
import random
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lightning_ext import MaskedLossModule, SequenceClassifier
from lightning_ext.encoders import (
    BagEncoder,
    CNNEncoder,
    Encoder,
    PretrainedEncoder,
    RNNEncoder,
    TransformerEncoder,
)
from lightning_ext.losses import MaskedMSELoss

ENCODERS = {
    "bag": BagEncoder,
    "cnn": partial(CNNEncoder, 4, (1, 2, 5), num_layers=2),
    "lstm": partial(RNNEncoder, "lstm", 5, 2, bidirectional=False),
    "bilstm": partial(RNNEncoder, "lstm", 5, 2),
    "bigru": partial(RNNEncoder, "gru", 5),
    "transformer": partial(TransformerEncoder, 8, 2, 2, dropout=0.0),
}
TOPICS = {
    "fruit": ["apple", "pear", "plum", "lemon"],
    "tool": ["hammer", "saw", "drill", "wrench"],
    "animal": ["otter", "heron", "fox", "moth"],
}


def labelled_texts(count=120, seed=0):
    """Return synthetic rows in which one word gives the label away."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        label = list(TOPICS)[index % 3]
        words = [*rng.choices(["the", "a", "old", "my", "is"], k=rng.randint(1, 6))]
        words.insert(rng.randint(0, len(words)), rng.choice(TOPICS[label]))
        rows.append((" ".join(words), label))
    return rows


def write_csv(path, rows, header=("text", "label")):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def save_tiny_bert(folder):
    """Write a real Hugging Face model with random weights, and return its folder."""
    from transformers import BertConfig, BertModel, BertTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "old", "my", "is", "##s"]
    words += [word for topic in TOPICS.values() for word in topic]
    Path(folder).mkdir()
    Path(folder, "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), hidden_size=16, **sizes)).save_pretrained(folder)
    return str(folder)


def make_encoder(name):
    return PretrainedEncoder(save_tiny_bert("bert")) if name == "pretrained" else ENCODERS[name]()


class Regressor(MaskedLossModule):
    def __init__(self, hidden: int = 4, **kwargs):
        super().__init__(**{"loss": MaskedMSELoss()} | kwargs)
        self.net = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 2))

    def forward(self, x):
        return self.net(x)


class PlainEncoder(nn.Module):
    """Meets the encoder's interface without deriving from anything of ours."""

    def __init__(self, width: int = 6):
        super().__init__()
        self.output_size = width

    def build(self, input_size):
        self.linear = nn.Linear(input_size, self.output_size)

    def forward(self, x, lengths):
        return self.linear(x).tanh()


class OwnEncoder(PlainEncoder, Encoder):
    pass


class OwnClassifier(SequenceClassifier):
    def __init__(self, temperature: float = 2.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters(ignore=["encoder"])
        self.temperature = temperature

    def forward(self, inputs, lengths):
        return super().forward(inputs, lengths) / self.temperature


class ActivatedClassifier(SequenceClassifier):
    def __init__(self, activation: nn.Module):
        super().__init__(BagEncoder())
        self.activation = activation


def sgd(lr=0.1):
    return partial(torch.optim.SGD, lr=lr)
