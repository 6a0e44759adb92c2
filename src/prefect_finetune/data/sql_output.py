"""Rows as a SQL table of their own."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.data.tables import in_batches, output_rows
from prefect_finetune.errors import InputError
from prefect_finetune.keys import digest
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.store import Store

_ADDRESS = re.compile(r"sql://(?P<block>[^/]+)/((?P<schema>\w+)\.)?(?P<table>\w+)")


def _column(field: Any) -> sql.Column[Any]:
    if pa.types.is_boolean(field.type):
        return sql.Column(field.name, sql.Boolean)
    if pa.types.is_integer(field.type):
        return sql.Column(field.name, sql.BigInteger)
    return sql.Column(field.name, sql.Double if pa.types.is_floating(field.type) else sql.Text)


def _values(row: dict[str, Any], table: sql.Table) -> dict[str, Any]:
    """A list or an object becomes JSON."""
    texts = (column.name for column in table.columns if isinstance(column.type, sql.Text))
    return row | {name: as_cell(row[name]) for name in texts if row[name] is not None}


class SqlTable:
    """Making one checks it. It replaces only a table that is as an earlier run left it, unless it may overwrite."""

    def __init__(self, name: str, source: DataSource, access: Access, store: Store, overwrite: bool) -> None:
        address = _ADDRESS.fullmatch(name)
        if not address:
            raise InputError(f'output: "{name}" names no table. Write it as sql://BLOCK/TABLE, or with SCHEMA.TABLE.')
        is_read = re.search(rf"\b{address['table']}\b", source.query or "", re.IGNORECASE)
        if is_read and overwrite:
            raise InputError(f'output: the query reads "{address["table"]}", which would be lost. Give another table.')
        assert access.database
        self.place = name
        self._engine = access.database(address["block"])
        self._name = address["table"]
        self._schema = address["schema"]
        self._store = store
        self._overwrite = overwrite
        self._record = f"outputs/{digest(name)[:32]}.json"
        with self._transaction() as connection:
            self._replaced(connection)

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).strip().partition("\n")[0].rstrip(".")
            raise InputError(f"output: {self.place} cannot be written ({cause}). Check the block.") from None
        finally:
            self._engine.dispose()

    def _existing(self, connection: sql.Connection) -> sql.Table | None:
        if not sql.inspect(connection).has_table(self._name, self._schema):
            return None
        return sql.Table(self._name, sql.MetaData(), schema=self._schema, autoload_with=connection)

    def _checksum(self, connection: sql.Connection) -> str | None:
        """It does not depend on the order of the rows."""
        table = self._existing(connection)
        if table is None:
            return None
        rows = connection.execute(sql.select(table), execution_options={"yield_per": 10_000})
        total = sum(int(digest(json.dumps(list(row), default=str)), 16) for row in rows)
        return digest([table.columns.keys(), total])

    def _replaced(self, connection: sql.Connection) -> str | None:
        found = None if self._overwrite else self._checksum(connection)
        if found and found not in (self._store.read_record(self._record) or {}).get("checksums", ()):
            raise InputError(
                f"output: {self.place} exists, and is not as an earlier run left it. "
                "Give another table, or set overwrite=true to replace it."
            )
        return found

    def write(self, rows: Path) -> int:
        """A table with the same columns is emptied and not dropped, so that its views and grants stay."""
        table = sql.Table(self._name, sql.MetaData(), *map(_column, pq.read_schema(rows)), schema=self._schema)
        with self._transaction() as connection:
            before = self._replaced(connection)
            old = self._existing(connection)
            if old is not None:
                connection.execute(old.delete())  # which also starts the transaction on SQLite
            if old is None or _form(old) != _form(table):
                table.drop(connection, checkfirst=True)
                table.create(connection)
            for batch in in_batches(output_rows(rows)):
                connection.execute(table.insert(), [_values(row, table) for row in batch])
            # With the old checksum too, in case the transaction fails.
            self._store.write_record(self._record, {"checksums": [before, self._checksum(connection)]})
        return 0


def _form(table: sql.Table) -> list[tuple[str, bool]]:
    return [(column.name, isinstance(column.type, sql.String)) for column in table.columns]
