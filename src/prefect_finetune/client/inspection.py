"""Reading data only to say how it is read."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.tables import read_rows
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.base import Kind
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.reading import DataSource

_EXAMPLES = 3


def _database(name: str) -> Any:
    from prefect_finetune.blocks.database import database  # Prefect is slow to load

    return database(name)


def summarise(source: DataSource) -> tuple[Kind, dict[str, Any]]:
    if "://" not in source.data and not Path(source.data).expanduser().exists():
        raise InputError(f"There is no file or folder at {source.data}. Check the path.")
    with tempfile.TemporaryDirectory() as scratch:
        rows, _ = pin_data(source, Access(database=_database)).read(Path(scratch))
        kind = kind_of(rows.schema.task)
        first_file, *_ = rows.files.values()
        first_rows = islice(read_rows(first_file), _EXAMPLES)
        examples = [kind.example(rows.schema, texts, label) for *texts, label, _ in first_rows]
        return kind, rows.summary | {"examples": examples}
