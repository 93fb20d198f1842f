"""Training steps and epochs against hand-written packed sequences.

With --data (a folder that holds trec/train.csv) the Trainer's rows use TREC, and otherwise
synthetic text.
"""

import copy
import logging
import tempfile
import warnings
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from timing import median_seconds, options, print_row
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_ext import JSONLogger, SequenceClassifier, TextClassificationData
from lightning_ext.data import read_labelled_texts
from lightning_ext.encoders import RNNEncoder

VOCABULARY = 8000


class HandWritten(LightningModule):
    """The usual packed LSTM classifier, with the weights of one of ours."""

    def __init__(self, ours):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(ours.embedding.weight.detach().clone(), False)
        self.rnn, self.head = copy.deepcopy((ours.encoder.rnn, ours.head))

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embedding(ids), lengths.cpu(), True, False)
        _, (hidden, _) = self.rnn(packed)
        return self.head(torch.cat(list(hidden[-1 - self.rnn.bidirectional :]), 1))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(*batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lstm(embedding, hidden, layers, both_ways, **sizes):
    encoder = RNNEncoder("lstm", hidden, layers, both_ways)
    plain = {"dropout": 0.0, "token_dropout": 0.0, "label_smoothing": 0.0}
    return SequenceClassifier(encoder, pooling="last", embedding_dim=embedding, **plain, **sizes)


def random_batches(count, size, long_tailed):
    for _ in range(count):
        if long_tailed:  # log-normal with a mean of 60
            lengths = torch.empty(size).log_normal_(3.69, 0.9).clamp(1, 600).round().long()
        else:
            lengths = torch.poisson(torch.full((size,), 9.0)).long() + 1
        ids = torch.randint(VOCABULARY, (size, int(lengths.max())))
        yield (ids, lengths), torch.randint(6, (size,))


def compare_steps(name, shape, size, long_tailed, settings):
    device = settings.device
    ours = lstm(*shape, vocab_size=VOCABULARY, num_classes=6).to(device)
    peer = HandWritten(ours).to(device)
    batches = list(random_batches(1 if settings.quick else 4, size, long_tailed))
    moved = [ours._apply_batch_transfer_handler(batch) for batch in batches]
    torch.testing.assert_close(ours(*moved[0][0]), peer(*moved[0][0]), atol=1e-3, rtol=1e-3)

    def steps(model, loss_of):
        optimizer = model.configure_optimizers()

        def run():
            for batch in moved:
                optimizer.zero_grad()
                loss_of(batch).backward()
                optimizer.step()

        return run

    jobs = {
        "ours": steps(ours, lambda batch: ours.training_loss(batch).mean()),
        "peer": steps(peer, lambda batch: F.cross_entropy(peer(*batch[0]), batch[1])),
    }
    seconds = median_seconds(jobs, device, rounds=1 if settings.quick else 5)
    work = f"Step of {name}, {'long-tailed with mean 60' if long_tailed else 'mean length 10'}"
    print_row(work, "packed, Adam", seconds["ours"] / len(moved), seconds["peer"] / len(moved))


def synthetic_rows(count):
    words = torch.randint(2000, (count, 16)).tolist()
    return [
        (" ".join(f"w{n}" for n in row[: 4 + i % 12]), str(i % 6)) for i, row in enumerate(words)
    ]


def fit(model, data, settings, **more):
    with tempfile.TemporaryDirectory() as folder:
        quiet = ("enable_checkpointing", "enable_model_summary", "enable_progress_bar")
        Trainer(
            **settings.trainer_options(),
            logger=JSONLogger(folder) if find_spec("matplotlib") else False,  # which draws
            **dict.fromkeys(quiet, False) | more,
        ).fit(model, data)


def compare_epochs(rows, settings):
    data = TextClassificationData(rows, batch_size=42, val_fraction=0)
    ours = lstm(50, 50, 2, False)
    fit(ours, data, settings, max_steps=1)
    encoded = ours.data_spec.tokenizer.encode([text for text, _ in rows])
    sequences = torch.from_numpy(encoded.ids).long().tensor_split(encoded.offsets[1:-1].tolist())
    pairs = [(ids, ours.labels.index(row[1])) for ids, row in zip(sequences, rows, strict=True)]

    def collate(batch):
        ids, labels = zip(*batch, strict=True)
        return (pad_sequence(ids, True), torch.tensor(list(map(len, ids)))), torch.tensor(labels)

    peer, loader = HandWritten(ours), DataLoader(pairs, 42, shuffle=True, collate_fn=collate)
    inputs, _ = collate(pairs[:42])
    torch.testing.assert_close(ours(*inputs), peer(*inputs), atol=1e-4, rtol=1e-4)
    jobs = {
        "ours": lambda: fit(ours, data, settings, max_epochs=1),
        "peer": lambda: fit(peer, loader, settings, max_epochs=1),
    }
    seconds = median_seconds(jobs, settings.device, rounds=1 if settings.quick else 7)
    print_row("An epoch of that LSTM, by the Trainer", "hand-written", *seconds.values())


if __name__ == "__main__":
    settings = options(__doc__)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for tail in (False, True):
        compare_steps("50 -> 2 x LSTM 50, batch 42", (50, 50, 2, False), 42, tail, settings)
    for tail in (False, True)[: 1 if settings.quick else 2]:
        compare_steps("300 -> BiLSTM 256, batch 64", (300, 256, 1, True), 64, tail, settings)
    if settings.data:
        rows = read_labelled_texts(settings.data / "trec" / "train.csv")
    else:
        rows = synthetic_rows(100 if settings.quick else 5000)
    compare_epochs(rows, settings)
