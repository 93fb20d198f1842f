"""Sequences of float features, from lists of arrays, ``.npz``, JSON Lines or ``.ts`` files."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold
from lightning_ext.data._examples import Examples
from lightning_ext.data._formats._files import decode, open_bytes, peek, read_lines
from lightning_ext.data._formats._json import is_json, json_records
from lightning_ext.data._formats._records import class_names, named_records
from lightning_ext.data._formats._sources import Source, as_path
from lightning_ext.data._formats._table import SAMPLE_ROWS
from lightning_ext.data._label_cells import label_reader, summary
from lightning_ext.data._limits import MAX_UNPACKED_BYTES
from lightning_ext.data._notices import Position, counted, inform, progress, shown, warn
from lightning_ext.text import TaskName

_Records = Iterable[tuple[int, Any]]

_LABEL_FIELDS = ("label", "labels", "target", "targets")


def read_feature_sequences(source: Source, name: str, task: TaskName | None) -> Examples:
    """Read float32 arrays ``[time, features]`` and, for a ``task``, a label for each."""
    path = as_path(source)
    if path is None:
        records = named_records(source, name, ("features", "label"))
        examples = Examples(name, "position", class_names=class_names(source, *_LABEL_FIELDS))
        return _collect(enumerate(records), examples, task)
    with open_bytes(path) as stream:
        if peek(stream, 2) == b"PK":
            return _collect(_npz_records(stream, name), Examples(name, "position"), task)
        text = decode(stream, name, None)
        if is_json(text, name):
            return _collect(json_records(text, name), Examples(name), task)
        return _collect(_ts_records(read_lines(text, name), name), Examples(name), task)


def _collect(records: _Records, examples: Examples, task: TaskName | None) -> Examples:
    unlabelled: list[Position] = []
    width, has_labels = None, task is None
    records = iter(progress(records, f"Reading {examples.source}"))
    first = list(islice(records, SAMPLE_ROWS))
    sample = [_label(_fields(record)) for _, record in first]
    read = label_reader(task, examples, sample, "") if task else None
    for number, record in chain(first, records):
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
        if read:
            cell = _label(fields)
            has_labels |= cell is not None
            if not (label := read(cell, number)):
                unlabelled.append(number)
                continue
            examples.labels.append(label)
        examples.inputs.append(array)
        examples.positions.append(number)
    if width is None or not (examples.inputs and has_labels):
        lacking = "labels. Give one for each sequence" if width else "steps. Add some sequences"
        raise InputError(f"{examples.source} has no {lacking}.")
    if unlabelled:
        warn(
            f"{examples.source}: left out {counted(len(unlabelled), 'sequence')} with no label "
            f"({examples.at(unlabelled)})."
        )
    examples.inputs = [array.reshape(-1, width) for array in examples.inputs]  # empty ones too
    examples.report_case_twins()
    sequences = counted(len(examples.inputs), "sequence")
    classes = f", {summary(task, examples)}" if task else ""
    inform(f"{examples.source}: {sequences} of {counted(width, 'feature')}{classes}.")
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


def _npz_records(stream: IO[bytes], name: str) -> _Records:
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
    if not fits or (labels is not None and labels.shape[:1] != lengths.shape):
        shapes = {
            key: archive[key].shape for key in ("features", "lengths", "labels") if key in archive
        }
        raise InputError(f"{name} has arrays that do not fit together: {shapes}. {form}")
    ends = np.cumsum(lengths)
    for index, (length, end) in enumerate(zip(lengths.tolist(), ends.tolist(), strict=True)):
        steps = features[index, :length] if padded else features[end - length : end]
        yield index, {"features": steps, "label": None if labels is None else labels[index]}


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
            f"{name} is not .npz, JSON Lines, or a .ts file without time stamps. Convert it to one "
            "of those, or pass (arrays, labels) in Python. For texts, use TextClassificationData "
            "(--data.train_file)."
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
