"""Parquet files, which need the ``tables`` extra."""

from collections.abc import Iterator
from typing import IO, Any

from lightning_ext._core import InputError, require
from lightning_ext.data._formats._table import Table, parsing
from lightning_ext.data._limits import MAX_UNPACKED_BYTES


def parquet_table(stream: IO[bytes], name: str) -> Table:
    """Read a Parquet file a few rows at a time."""
    parquet = require("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    with parsing(name, "Parquet file"):
        file = parquet.ParquetFile(stream)
        sizes = [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]
    if max(sizes, default=0) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} has a row group that unpacks to {max(sizes) // 2**20:,} MiB, and the limit is "
            f"{MAX_UNPACKED_BYTES // 2**20:,} MiB. Write it with a smaller row_group_size."
        )

    def rows() -> Iterator[tuple[Any, ...]]:
        with parsing(name, "Parquet file"):
            for batch in file.iter_batches(batch_size=256):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    names, types = file.schema_arrow.names, file.schema_arrow.types
    return Table(name, enumerate(rows(), 1), "row", names, form="Parquet", types=types)
