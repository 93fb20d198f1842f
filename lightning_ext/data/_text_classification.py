"""The DataModule for texts that have one label each."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._base import SequenceData, Split
from lightning_ext.data._codecs import Encoded
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._sources import Source
from lightning_ext.data._holding_out import DEFAULT_VAL_FRACTION
from lightning_ext.data._labelled_texts import read_texts
from lightning_ext.data._notices import inform, listed, shown
from lightning_ext.data._options import TableOptions
from lightning_ext.data._tokenizing import TokenizerOptions
from lightning_ext.text import DataSpec

# These say what the model learnt from. The other options describe how one file was saved, so they
# are restored for the training file alone.
_COLUMN_CHOICES = ("text_column", "label_column", "likely_text", "likely_label")


class TextClassificationData(SequenceData):
    """Texts and labels from CSV, TSV, xlsx, JSON or Parquet files, lists or DataFrames.

    Batches are ``((ids, lengths), targets)``, padded with 0 to their own longest row, and
    ``((ids, lengths),)`` for prediction.

    Args:
        train_file: A file, a folder with a folder for each class, or the examples: a DataFrame,
            a Hugging Face ``Dataset``, ``(texts, labels)``, or a list of ``(text, label)`` pairs
            or of dictionaries.
        val_file: Likewise. Without it, part of the training rows is held out.
        test_file: Likewise.
        predict_file: Texts to classify. It needs no labels.
        text_column: A name, or a position counted from 0. Found automatically if left out.
        label_column: Likewise.
        batch_size: Rows in a batch, on each device.
        val_fraction: The share of each class to hold out when there is no ``val_file``.
        split_seed: Chooses those rows. The order of training follows ``seed_everything``.
        max_length: Tokens kept of each text: 256 unless the model brings its own tokenizer.
        max_vocab_size: The most tokens to learn from the training rows.
        min_frequency: How often a word or a piece must occur to become a token.
        lowercase: Whether the tokenizer ignores case.
        header: Whether the files have a row of column names. Found automatically if left out.
        delimiter: The character between cells, ``tab`` or ``space``. Found if left out.
        encoding: Needed only if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: The sheet to read, if several in a workbook hold data.
        quotes: ``False`` if quotes never enclose a cell, and are always part of a text.
        group_by_length: Whether a training batch holds rows of like length, to save padding.
        num_workers: Loader processes. Batches are cheap to make, so 0 is usually fastest.

    Example:
        >>> data = TextClassificationData([("good", "pos"), ("bad", "neg")] * 10, batch_size=4)
        >>> (ids, lengths), targets = next(iter(data.train_dataloader()))
        >>> ids.shape, targets.shape
        (torch.Size([4, 1]), torch.Size([4]))
    """

    def __init__(
        self,
        train_file: Source | None = None,
        val_file: Source | None = None,
        test_file: Source | None = None,
        predict_file: Source | None = None,
        text_column: str | int | None = None,
        label_column: str | int | None = None,
        batch_size: int = 32,
        *,
        val_fraction: float = DEFAULT_VAL_FRACTION,
        split_seed: int = 0,
        max_length: int | None = None,
        max_vocab_size: int = 30_000,
        min_frequency: int = 2,
        lowercase: bool = True,
        header: bool | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        quotes: bool | None = None,
        group_by_length: bool = True,
        num_workers: int = 0,
    ) -> None:
        super().__init__(
            (train_file, val_file, test_file, predict_file),
            batch_size=batch_size,
            val_fraction=val_fraction,
            split_seed=split_seed,
            group_by_length=group_by_length,
            num_workers=num_workers,
        )
        self._tokenizing = TokenizerOptions(max_length, max_vocab_size, min_frequency, lowercase)
        self._given = TableOptions(
            text_column, label_column, header, delimiter, encoding, sheet, quotes
        )
        self._trained_with = TableOptions()  # how the training file was read, here or earlier

    @property
    def predict_texts(self) -> list[str]:
        """One text for each row of ``predict_file``, in order. A row with none gives ``""``."""
        return self._examples("predict").inputs

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reading": asdict(self._trained_with)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        stored = TableOptions(**state_dict.get("reading", asdict(self._trained_with)))
        if stored != self._trained_with:
            self._trained_with = stored
            self._forget()

    def _options(self, split: Split) -> TableOptions:
        """Return the user's options, with those that the training file was read with beneath."""
        stored = asdict(self._trained_with)
        if split != "train":
            stored = {key: stored[key] for key in _COLUMN_CHOICES}
        given = {key: value for key, value in asdict(self._given).items() if value is not None}
        return TableOptions(**stored | given)

    def _read(self, source: Source, name: str, split: Split) -> Examples:
        options = self._options(split)
        examples, layout = read_texts(source, name, options, labelled=split != "predict")
        if split == "train" and layout.label:
            _refuse_ids_as_labels(examples, str(layout.label))
            _report_lone_rows(examples)
            self._trained_with = replace(
                options, likely_text=layout.text.name, likely_label=layout.label.name
            )
        return examples

    def _describes_inputs(self, spec: DataSpec) -> bool:
        return spec.tokenizer is not None

    def _describe_inputs(self, known: DataSpec, train: Examples) -> DataSpec:
        return replace(known, tokenizer=self._tokenizing.train(train.inputs))

    def _encode(self, examples: Examples, spec: DataSpec) -> Encoded:
        if spec.tokenizer is None:
            raise self._untrained("tokenizer")
        tokens = self._tokenizing.encode(examples, spec.tokenizer)
        return self._codec.with_targets(tokens.ids, tokens.offsets, examples, spec, tokens)


def _refuse_ids_as_labels(examples: Examples, column: str) -> None:
    classes, rows = len(examples.classes), len(examples.labels)
    unique = classes > 0.8 * rows or classes > len(set(examples.inputs))
    if (classes >= 8 and unique) or examples.labels == examples.inputs:
        raise InputError(
            f"{examples.source}: the label column, {column}, has {classes:,} different values in "
            f"{rows:,} rows ({listed(list(map(shown, examples.classes)), most=3)}), so it looks "
            "like an id or the text. Set label_column to the column that holds the classes."
        )


def _report_lone_rows(examples: Examples) -> None:
    """Name the classes that are most likely a typing slip, or a spreadsheet's row of totals."""
    lone = [name for name, rows in Counter(examples.labels).items() if rows == 1]
    if lone:
        inform(f"Classes with a single row, which is kept for training: {examples.located(lone)}.")
