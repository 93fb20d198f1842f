"""The DataModule for sequences of float features, and the files that it reads."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._utils.errors import InputError
from lightning_ext.data._base import SequenceData, Split
from lightning_ext.data._cells import fold
from lightning_ext.data._examples import Examples, LabelRules
from lightning_ext.data._messages import (
    MAX_UNPACKED_BYTES,
    counted,
    inform,
    progress,
    shown,
    warn,
)
from lightning_ext.data._other_tasks import refuse_other_labels
from lightning_ext.data._splits import DEFAULT_VAL_FRACTION
from lightning_ext.data._targets import Codec, Encoded, RowTask
from lightning_ext.data.formats._files import decode, open_bytes, peek, read_lines
from lightning_ext.data.formats._records import (
    class_names,
    group_in,
    is_json,
    json_records,
    named_records,
    records_of,
)
from lightning_ext.data.formats._sources import Source, as_path, is_parquet, parquet_table
from lightning_ext.text import DataSpec

_Records = Iterable[tuple[int, Any]]

_LABEL_FIELDS = ("label", "labels", "target", "targets")


class FeatureSequenceData(SequenceData):
    """A DataModule for labeled ``[time, features]`` arrays of unequal length.

    Batches are ``((features, lengths), targets)``, with float32 ``[batch, time, features]``
    padded with 0. They are not scaled here: the model is told each feature's mean and standard
    deviation over the training rows, and keeps them in its checkpoint. The targets follow the
    model's task, as ``TextClassificationData``'s do.

    Args:
        train: ``(arrays, labels)``, a list of ``(array, label)`` pairs, or the path of an ``.npz``,
            JSON Lines, Parquet or ``.ts`` file.
        val: In the same forms. Without it, part of the training sequences is held out.
        test: In the same forms.
        predict: A list of arrays, or a path.
        batch_size: Sequences in a batch, per device.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. By default the model's. With
            a model that has none, it is multi-label if the labels are a matrix or lists.
        group_column: A field of the records, or an array of the ``.npz`` file, such as a device's
            id. Sequences that share a value stay on one side of the validation split.
        missing_labels: Labels that stand for none, besides such as ``#N/A`` and ``NULL``.
        exact_labels: Whether to take labels as they are typed. By default, spellings that differ
            in case or spacing are one label, and such as ``#N/A`` are none.
        val_fraction: The share of each class to hold out when there is no ``val``.
        split_seed: The seed of that split.
        group_by_length: Whether to batch training sequences of similar length, to save padding.
        num_workers: ``DataLoader`` worker processes.

    Example:
        >>> arrays = [np.ones((5, 3)), np.zeros((2, 3))]
        >>> data = FeatureSequenceData((arrays, ["walk", "rest"]), val_fraction=0)
        >>> (features, lengths), targets = next(iter(data.train_dataloader()))
        >>> features.shape
        torch.Size([2, 5, 3])
    """

    _source_suffix = ""

    def __init__(
        self,
        train: Source | None = None,
        val: Source | None = None,
        test: Source | None = None,
        predict: Source | None = None,
        batch_size: int = 32,
        *,
        task: RowTask | None = None,
        group_column: str | None = None,
        missing_labels: list[str] | None = None,
        exact_labels: bool = False,
        val_fraction: float = DEFAULT_VAL_FRACTION,
        split_seed: int = 0,
        group_by_length: bool = True,
        num_workers: int = 0,
    ) -> None:
        super().__init__(
            (train, val, test, predict),
            batch_size=batch_size,
            val_fraction=val_fraction,
            split_seed=split_seed,
            group_by_length=group_by_length,
            num_workers=num_workers,
            group_column=group_column,
            rules=LabelRules(missing_labels, exact_labels),
            task=task,
        )

    def _read(self, source: Source, name: str, split: Split) -> Examples:
        task = None if split == "predict" else self._codec
        examples = read_feature_sequences(source, name, task, self._rules, self._groups_of(split))
        is_sure = bool(self._asked[0]) or self._resumed
        if split == "train" and not self._codec.takes_columns and not is_sure:
            refuse_other_labels(examples)
        return examples

    def _describes_inputs(self, spec: DataSpec) -> bool:
        return spec.feature_mean is not None and spec.feature_std is not None

    def _describe_inputs(self, known: DataSpec, train: Examples) -> DataSpec:
        steps = max(sum(map(len, train.inputs)), 1)
        mean = np.sum([array.sum(0, np.float64) for array in train.inputs], 0) / steps
        squares = np.sum([np.square(array - mean).sum(0) for array in train.inputs], 0)
        std = np.sqrt(squares / steps)
        # A constant feature is left unscaled, since dividing by its spread would give NaN.
        std[std <= np.abs(mean) * 1e-12] = 1
        return replace(known, feature_mean=tuple(mean.tolist()), feature_std=tuple(std.tolist()))

    def _encode(self, examples: Examples, spec: DataSpec) -> Encoded:
        values = np.concatenate(examples.inputs)
        if spec.feature_mean is not None and values.shape[1] != len(spec.feature_mean):
            raise InputError(
                f"{examples.source} has {values.shape[1]} features at each step, but training had "
                f"{len(spec.feature_mean)}. Give the same features, as [time, features]."
            )
        offsets = np.cumsum([0, *map(len, examples.inputs)])
        return self._codec.with_targets(values, offsets, examples, spec)


def read_feature_sequences(
    source: Source, name: str, task: Codec | None, rules: LabelRules, group: str | int | None
) -> Examples:
    """Read float32 arrays ``[time, features]`` and, for a ``task``, a label for each."""

    def collect(records: _Records, unit: str) -> Examples:
        names = class_names(source, *_LABEL_FIELDS)
        return _collect(records, Examples(name, unit, class_names=names, rules=rules), task, group)

    if (path := as_path(source)) is None:
        return collect(enumerate(named_records(source, name, ("features", "label"))), "position")
    with open_bytes(path) as stream:
        if peek(stream, 2) == b"PK":
            return collect(_npz_records(stream, name, group), "position")
        if is_parquet(stream):
            return collect(records_of(parquet_table(stream, name)), "row")
        text = decode(stream, name, None, ".npz, JSON Lines, Parquet or .ts")
        if is_json(text, name):
            return collect(json_records(text, name), "line")
        return collect(_ts_records(read_lines(text, name), name), "line")


def _collect(
    records: _Records, examples: Examples, task: Codec | None, group: str | int | None
) -> Examples:
    width, cells = None, []
    for number, record in progress(records, f"Reading {examples.source}"):
        where = f"{examples.source}, {examples.unit} {number}"
        fields = _fields(record)
        if fields.get("features") is None:
            raise InputError(
                f"{where}: found {shown(record, 60)}, but a record needs 'features', a list with "
                "one list of numbers for each step."
            )
        array = _as_steps(fields["features"], where)
        if len(array):
            width = width or array.shape[1]
            if array.shape[1] != width:
                raise InputError(
                    f"{where}: the sequence has shape {array.shape}, but earlier ones have "
                    f"{counted(width, 'feature')}. Each must be [time, features]: transpose them "
                    "if time comes last."
                )
        examples.inputs.append(array)
        examples.positions.append(number)
        cells.append(_label(fields))
        if group is not None:
            examples.groups.append(group_in(fields, group, where))
    if width is None:
        raise InputError(f"{examples.source} has no steps. Add some sequences.")
    examples.inputs = [array.reshape(-1, width) for array in examples.inputs]  # empty ones too
    if task:
        examples = _labelled(examples, cells, task)
    sequences = counted(len(examples.inputs), "sequence")
    classes = f", {task.summary(examples)}" if task else ""
    inform(f"{examples.source}: {sequences} of {counted(width, 'feature')}{classes}.")
    return examples


def _labelled(examples: Examples, cells: list[Any], task: Codec) -> Examples:
    examples.labels = task.read(examples, cells)
    kept = [index for index, label in enumerate(examples.labels) if label]
    if not kept or all(cell is None for cell in cells):
        raise InputError(f"{examples.source} has no labels. Give one for each sequence.")
    pairs = zip(examples.positions, examples.labels, strict=True)
    if unlabelled := [number for number, label in pairs if not label]:
        warn(
            f"{examples.source}: left out {counted(len(unlabelled), 'sequence')} with no label "
            f"({examples.at(unlabelled)})."
        )
    examples = examples.select(kept)
    examples.refuse_doubtful_labels()
    examples.merge_spellings()
    return examples


def _fields(record: Any) -> dict[str, Any]:
    return {fold(k): v for k, v in record.items()} if isinstance(record, Mapping) else {}


def _label(fields: dict[str, Any]) -> Any:
    return next((fields[name] for name in _LABEL_FIELDS if name in fields), None)


def _as_steps(value: Any, where: str) -> NDArray[np.float32]:
    if isinstance(value, Tensor):
        value = value.detach().cpu().float().numpy()
    try:
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and is refused below
            array = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{where}: the sequence is not an array of numbers ({str(error)[:100]}). Give every "
            "step the same number of features."
        ) from None
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1]:
        raise InputError(
            f"{where}: the sequence has shape {array.shape}, but must be [time, features]."
        )
    if not np.isfinite(array).all():
        step, feature = np.argwhere(~np.isfinite(array))[0]
        raise InputError(
            f"{where}: feature {feature} at step {step} is {array[step, feature]}, but must be "
            "finite. Fill in or drop missing values, and cut off any padding."
        )
    return array


def _npz_records(stream: IO[bytes], name: str, group: str | int | None) -> _Records:
    """Read ``features``, padded or end to end, with their ``lengths`` and ``labels``."""
    members = zipfile.ZipFile(stream).infolist()
    if sum(m.file_size for m in members if m.compress_type) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**20:,} MiB. If it "
            "really is that large, write it with numpy.savez, which does not compress."
        )
    stream.seek(0)
    archive = np.load(stream, allow_pickle=False)
    form = (
        "It needs 'features', either [sequences, time, features] or [steps, features] end to end, "
        "with each sequence's number of steps in 'lengths' and its class in 'labels'."
    )
    if "features" not in archive:
        raise InputError(f"{name} holds {shown(list(archive), 100)}. {form}")
    try:
        features, lengths, labels = map(archive.get, ("features", "lengths", "labels"))
        groups = archive.get(str(group))
    except (ValueError, MemoryError) as error:
        raise InputError(f"{name} does not hold plain arrays ({error}). {form}") from None

    padded = features.ndim == 3 or (features.ndim == 2 and lengths is None)
    if lengths is None:
        lengths = np.full(len(features), features.shape[1]) if padded else np.empty(())
    fits = lengths.ndim == 1 and lengths.dtype.kind in "iu" and (lengths >= 0).all()
    if fits and padded:
        fits = len(lengths) == len(features) and (lengths <= features.shape[1]).all()
    elif fits:
        fits = features.shape[:1] == (lengths.sum(),)
    if not fits or any(a is not None and a.shape[:1] != lengths.shape for a in (labels, groups)):
        keys = "features", "lengths", "labels", str(group)
        shapes = {key: archive[key].shape for key in keys if key in archive}
        raise InputError(f"{name} has arrays that do not fit together: {shapes}. {form}")
    ends = np.cumsum(lengths)
    for index, (length, end) in enumerate(zip(lengths.tolist(), ends.tolist(), strict=True)):
        steps = features[index, :length] if padded else features[end - length : end]
        record = {"features": steps, "label": None if labels is None else labels[index]}
        yield index, record if groups is None else record | {str(group): groups[index]}


def _ts_records(lines: Iterator[str], name: str) -> _Records:
    """Read the format of the UEA and UCR archives: features split by colons, then the label."""
    numbered = ((number, line.strip()) for number, line in enumerate(lines, 1))
    filled = ((number, line) for number, line in numbered if line and line[0] not in "#%")
    settings = set()
    for _, line in filled:
        settings.add(" ".join(line.lower().split()[:2]))
        if "@data" in settings or not line.startswith("@"):
            break
    if "@data" not in settings or "@timestamps true" in settings:
        raise InputError(
            f"{name} is not .npz, JSON Lines, Parquet, or a .ts file without time stamps. Convert "
            "it to one of those, or pass (arrays, labels) in Python. For texts, use "
            "TextClassificationData (--data.train_file)."
        )
    for number, line in filled:
        series = line.split(":")
        labelled = "@targetlabel true" in settings or "@classlabel false" not in settings
        label = series.pop() if labelled else None
        values = [each.replace("?", "nan").split(",") for each in series]
        if len(set(map(len, values))) != 1:
            raise InputError(
                f"{name}, line {number}: the features have lengths {list(map(len, values))}, but "
                "must all have one, and be followed by a colon and the label."
            )
        yield number, {"features": list(zip(*values, strict=True)), "label": label}
