"""Sample rows, ways to save them, and a small model that keeps its tokenizer as ours do."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import torch
from lightning.pytorch import LightningModule

from lightning_ext.data import TextClassificationData
from lightning_ext.text import DataSpec, KeepsDataSpec

ROWS = [
    ("The café is great, really", "pos"),
    ("Terrible service; never again", "neg"),
    ('She said "wow" twice\nand left happy', "pos"),
    ("It costs 5 € and is not worth it", "neg"),
    ("A naïve but lovely little film", "pos"),
    ("Too slow for my taste", "neg"),
]
HEADER = ("text", "label")


def delimited(rows, delimiter=",", newline="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue().replace("\n", newline)


def save(content, name="data.csv", encoding="utf-8"):
    data = content if isinstance(content, bytes) else content.encode(encoding)
    Path(name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
    return name


def save_csv(rows, name="data.csv"):
    return save(delimited(rows), name)


def save_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell in (cell for sheet in book for row in sheet for cell in row):
        if isinstance(cell.value, str):
            cell.data_type = "s"  # or openpyxl would store "=1" as a formula
    book.save("data.xlsx")
    return "data.xlsx"


def save_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records(rows)), "data.parquet")
    return "data.parquet"


def records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


def json_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def texts_to_predict(source, **options):
    return TextClassificationData(predict_file=source, **options).predict_texts


def numbered_rows(count):
    """Rows of varied length, sorted by label, that can each be told from its token ids."""
    return [
        (" ".join(f"{i:03d}") + " word" * (i * 7 % 23), "abc"[3 * i // count]) for i in range(count)
    ]


def rows_of(batch):
    ids, lengths = batch[0]
    return [tuple(row[:length].tolist()) for row, length in zip(ids, lengths, strict=True)]


class Recorder(LightningModule):
    """Any model at all: it knows nothing of tokenizers, and remembers the batches it was given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = {"train": [], "val": [], "test": []}

    def training_step(self, batch):
        self.batches["train"].append(batch)
        return (self.weight - 1).square()

    def validation_step(self, batch):
        self.batches["val"].append(batch)

    def test_step(self, batch):
        self.batches["test"].append(batch)

    def predict_step(self, batch):
        return rows_of(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def rows(self, stage):
        return [rows_of(batch) for batch in self.batches[stage]]

    def targets(self, stage):
        return torch.cat([batch[1] for batch in self.batches[stage]]).tolist()


class Keeper(Recorder, KeepsDataSpec):
    """A model that completes its spec from the DataModule, and keeps it."""

    def __init__(self, spec=None):
        super().__init__()
        self.spec = spec or DataSpec()

    @property
    def data_spec(self):
        return self.spec

    def configure_model(self):
        self.spec = self.trainer.datamodule.complete_spec(self.spec)


def table_of(data, split="test", spec=None):
    """Return the label names, and one split's targets as lists, with None where one is unknown."""
    targets = torch.cat([batch[1] for batch in getattr(data, f"{split}_dataloader")()])
    assert (targets.dtype, targets.ndim) == (torch.float32, 2)
    rows = [[None if value != value else value for value in row] for row in targets.tolist()]
    return data.complete_spec(spec or DataSpec()).labels, rows


def read_as(task, source, /, **options):
    """Train and test on one source, with a model's task or with none."""
    data = TextClassificationData(source, test_file=source, val_fraction=0, **options)
    data._follow(task)
    return table_of(data)
