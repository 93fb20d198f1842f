"""Tables that arrive as objects: parsed JSON, Python lists and DataFrames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lightning_ext._core import InputError
from lightning_ext.data._column_names import fold
from lightning_ext.data._formats._table import SAMPLE_ROWS, Row, Table
from lightning_ext.data._notices import shown


def python_table(source: Any, name: str) -> Table:
    """Read a DataFrame, a mapping of columns, ``(texts, labels)``, or a list of rows."""
    source = _with_none_for_missing(source)
    if hasattr(source, "itertuples"):
        rows = source.itertuples(index=False, name=None)
        return Table(name, enumerate(rows), "position", list(map(str, source.columns)))
    if _is_two_columns(source):
        source = dict(zip(("text", "label"), source, strict=True))
    if isinstance(source, Mapping):
        return _column_table(source, name, "position", first=0)
    return _record_table(enumerate(source), name, "position", pairs=True)


def named_records(source: Any, name: str, keys: tuple[str, str]) -> Iterator[Any]:
    """Yield a mapping for each example whose input is itself a list, so a pair must be a tuple."""
    if _is_two_columns(source):
        source = dict(zip(keys, source, strict=True))
    if isinstance(source, Mapping) or hasattr(source, "itertuples"):
        table = python_table(source, name)
        source = (dict(zip(table.columns or (), row, strict=True)) for _, row in table.rows)
    for example in source:
        if isinstance(example, Mapping):
            yield example
        elif isinstance(example, tuple) and len(example) == 2 and is_list(example[0]):
            yield dict(zip(keys, example, strict=True))
        else:
            yield {keys[0]: example}


def is_list(value: Any) -> bool:
    """Say whether a value is a list, a tuple or an array, rather than one item or a record."""
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes | Mapping)


def _is_two_columns(source: Any) -> bool:
    """Tell ``(inputs, labels)`` from a tuple of two rows."""
    if not isinstance(source, tuple) or len(source) != 2 or not all(map(is_list, source)):
        return False
    return not all(isinstance(each, tuple) and len(each) == 2 for each in source)


def _with_none_for_missing(values: Any) -> Any:
    """Replace pandas' several kinds of missing value, without importing it."""
    return values.astype(object).where(values.notna(), None) if hasattr(values, "notna") else values


def json_table(records: Iterator[tuple[int, Any]], name: str) -> Table:
    """Read records, which a file's only object may wrap or hold column by column."""
    head = list(islice(records, 2))
    if len(head) == 1 and isinstance(whole := head[0][1], dict) and whole:
        lists = [
            value
            for value in whole.values()
            if isinstance(value, list) and value and isinstance(value[0], dict | list)
        ]
        if len(lists) == 1 and "text" not in map(fold, whole):
            return _record_table(enumerate(lists[0], 1), name, "record")
        if all(isinstance(value, list | dict) for value in whole.values()):
            columns = {k: list(v.values()) if isinstance(v, dict) else v for k, v in whole.items()}
            return _column_table(columns, name, "record", first=1)
    return _record_table(chain(head, records), name, "line")


def _column_table(columns: Mapping[Any, Any], name: str, unit: str, first: int) -> Table:
    sizes = {key: len(value) if is_list(value) else None for key, value in columns.items()}
    if len(set(sizes.values())) > 1 or None in sizes.values():
        raise InputError(
            f"{name} has columns of lengths {shown(sizes, 200)}, but each must be a list with one "
            "value for each example."
        )
    cells = map(_with_none_for_missing, columns.values())
    rows = enumerate(zip(*cells, strict=True), first)
    return Table(name, rows, unit, list(map(str, columns)))


def _record_table(
    records: Iterator[tuple[int, Any]], name: str, unit: str, pairs: bool = False
) -> Table:
    """Read rows that are all mappings, or all lists or single values."""
    sample = list(islice(records, SAMPLE_ROWS))
    records = chain(sample, records)
    mappings = [record for _, record in sample if isinstance(record, Mapping)]
    if mappings:
        spelled = {fold(key): str(key) for each in mappings for key, _ in _flatten(each)}
        rows = _keyed_rows(records, list(spelled), f"{name}, {unit}")
        return Table(name, rows, unit, list(spelled.values()))
    width = max((len(record) if is_list(record) else 1 for _, record in sample), default=1)
    columns = ["text", "label"][:width] if width == 1 or (pairs and width == 2) else None
    rows = ((number, list(each) if is_list(each) else [each]) for number, each in records)
    return Table(name, rows, unit, columns)


def _keyed_rows(records: Iterable[tuple[int, Any]], keys: Sequence[str], at: str) -> Iterator[Row]:
    for number, record in records:
        if not isinstance(record, Mapping | None):
            raise InputError(
                f"{at} {number}: found {shown(record)} among records with named fields. Give every "
                "record the same form."
            )
        fields = {fold(key): value for key, value in _flatten(record or {})}
        yield number, [fields.get(key) for key in keys]


def _flatten(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Name the fields of nested objects ``outer.inner``."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
