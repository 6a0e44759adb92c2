"""A SQL query's result as a file of JSON Lines. The query can only read."""

import json
import re
import sqlite3
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

MAX_ROWS = 5_000_000
MAX_CHARACTERS = 4 * 10**9
_READ_ONLY = {
    **dict.fromkeys(["postgresql", "mysql", "mariadb", "oracle"], "set transaction read only"),
    "sqlite": "pragma query_only = on",
}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/|\$(\w*)\$.*?\$\1\$""", re.DOTALL)
_QUERY = re.compile(r"[\s(]*(select|with|values|table|from)\b[^;]*[;\s]*", re.IGNORECASE)
_WRITING = re.compile(
    r"\b(insert|update|delete|merge|into|drop|alter|create|truncate|grant|exec(ute)?)\b", re.IGNORECASE
)


def _require_reading(query: str, dialect: str) -> None:
    """A second statement could undo the read-only mode. Where there is no such mode, the words must tell."""
    bare = _QUOTED.sub(" ", query)
    if not _QUERY.fullmatch(bare) or (dialect not in _READ_ONLY and _WRITING.search(bare)):
        raise InputError("query: it must be one statement that only reads, such as SELECT. Nothing was run.")


def _lines(connection: "Connection", query: str) -> Iterator[str]:
    if setting := _READ_ONLY.get(connection.dialect.name):
        connection.exec_driver_sql(setting)
    result: Any = connection.execution_options(no_parameters=True, yield_per=10_000).exec_driver_sql(query)
    names = list(result.keys())
    if len(set(names)) < len(names):
        raise InputError(f"query: some of its columns share a name ({listed(names)}). Rename them with AS.")
    characters = 0
    for count, row in enumerate(result, start=1):
        line = json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False, default=as_cell) + "\n"
        characters += len(line)
        if count > MAX_ROWS or characters > MAX_CHARACTERS:
            raise InputError(
                f"query: its result is over the limit of {MAX_ROWS:,} rows or {MAX_CHARACTERS:,} characters. "
                "Add a LIMIT, or export the rows to a Parquet file."
            )
        yield line


def _write(lines: Iterator[str], file: Path, sort: bool) -> None:
    with closing(sqlite3.connect("")) as sorter, file.open("w", encoding="utf-8") as output:
        sorter.execute("create table lines (line text)")
        if not sorter.executemany("insert into lines values (?)", zip(lines)).rowcount:
            raise InputError("query: it gives no rows. Check its conditions.")
        ordered = sorter.execute("select line from lines order by " + ("line" if sort else "rowid"))
        output.writelines(line for (line,) in ordered)


def _export(engine: "Engine", query: str, file: Path, sort: bool, opened: list[Any]) -> None:
    from sqlalchemy.exc import DBAPIError, SQLAlchemyError

    try:
        with engine.connect() as connection:
            opened.append(connection.connection.driver_connection)
            _write(_lines(connection, query), file, sort)
    except SQLAlchemyError as error:
        cause = str(error.orig if isinstance(error, DBAPIError) else error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"query: it failed ({cause}). Check the block, and that the query only reads.") from None
    finally:
        engine.dispose()


def export_rows(engine: "Engine", query: str, file: Path, sort: bool) -> None:
    """With `sort`, the same rows give the same file in whatever order they come. SQLite sorts them on disk.

    A driver hears no signal while it waits for the database, so it waits in another thread.
    """
    _require_reading(query, engine.dialect.name)
    outcome = Future[None]()
    opened = list[Any]()

    def export() -> None:
        try:
            _export(engine, query, file, sort, opened)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=export, daemon=True).start()
    try:
        outcome.result()
    finally:
        for connection in () if outcome.done() else opened:
            with suppress(Exception):  # a driver that has neither is left to the end of this process
                (getattr(connection, "interrupt", None) or connection.cancel)()
