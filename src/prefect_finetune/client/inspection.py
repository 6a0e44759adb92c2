"""Reading data only to say how it is read."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.summary import Summary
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


class Inspection(NamedTuple):
    kind: Kind
    summary: Summary
    examples: list[dict[str, Any]]
    """The first rows, as `Kind.example` gives them."""

    def as_json(self) -> dict[str, Any]:
        return self.summary.as_json() | {"examples": self.examples}


def summarise(source: DataSource) -> Inspection:
    if "://" not in source.data and not Path(source.data).expanduser().exists():
        raise InputError(f"There is no file or folder at {source.data}. Check the path.")
    with tempfile.TemporaryDirectory() as scratch:
        rows, _ = pin_data(source, Access(database=_database)).read(Path(scratch))
        kind = kind_of(rows.schema.task)
        first_file, *_ = rows.files.values()
        first_rows = islice(read_rows(first_file), _EXAMPLES)
        examples = [kind.example(rows.schema, texts, label) for *texts, label, _ in first_rows]
        return Inspection(kind, rows.summary, examples)
