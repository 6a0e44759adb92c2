"""Parquet and Arrow."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.names import class_names
from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import Row, Table, as_cell, empty, file_error


def read_columnar(file: File) -> Table:
    is_arrow = file.head().startswith((b"ARROW1", b"\xff\xff\xff\xff"))

    def batches() -> Iterator[Any]:
        try:
            if not is_arrow:
                opened = pq.ParquetFile(file.path, pre_buffer=False, buffer_size=2**20)
                groups = map(opened.metadata.row_group, range(opened.num_row_groups))
                file.require_expansion(sum(group.total_byte_size for group in groups))
                yield from opened.iter_batches(4096)
            elif file.head().startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file.path)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pa.ipc.open_stream(file.path)
        except (pa.ArrowException, OSError) as error:
            raise file_error(file.name, f"it cannot be read ({str(error).rstrip('.')}). Export it again.") from None

    def rows() -> Iterator[Row]:
        values = (row for batch in batches() for row in zip(*(each.to_pylist() for each in batch.columns), strict=True))
        return enumerate((list(map(as_cell, row)) for row in values), 1)

    first = next(batches(), None)
    if first is None:
        raise empty(file.name)
    table = Table(file.name, first.schema.names, rows, {"format": "Arrow" if is_arrow else "Parquet"}, batches=batches)
    with suppress(KeyError, TypeError, ValueError):
        table.class_names = class_names(json.loads(first.schema.metadata[b"huggingface"])["info"]["features"])
    return table
